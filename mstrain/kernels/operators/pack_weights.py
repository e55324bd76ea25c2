"""Packing a frozen weight once, for a kernel that would otherwise do so in each call."""

from mstrain.graph import Quantized
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.decoding import Dequantizer, Weight
from mstrain.kernels.parts.packing import Packing
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor


def pack_weights(target: Target, weight: Weight, packing: Packing) -> list[Tensor]:
    """Return the tensor of a `PackedWeight`."""
    k = Kernel("pack_weights", target)
    storage = Dequantizer(k, weight) if isinstance(weight, Quantized) else k.read(weight)
    packing.reading(storage).add_phase(k, k.output(packing.shape))
    return k.run()
