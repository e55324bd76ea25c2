"""Packing a frozen weight once, for a kernel that would otherwise do so in each call."""

from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.decoding import Weight
from mstrain.kernels.parts.packing import Packing
from mstrain.kernels.parts.weights import declare_weight
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor


def pack_weights(target: Target, weight: Weight, packing: Packing) -> list[Tensor]:
    """Return the tensor of a `PackedWeight`."""
    k = Kernel("pack_weights", target)
    packing.reading(declare_weight(k, weight)).add_phase(k, k.output(packing.shape))
    return k.run()
