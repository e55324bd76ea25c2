"""LayerNorm, the cross-entropy, dropout, recurrences, resampling, and products and formulas on views, on the kernels."""

from mstrain.kernels import cross_entropy, dropout, layer_norm, recurrence, resample, strided, view_product
from mstrain.ops.activations import dropout_seeds
from mstrain.ops.registry import Array, op
from mstrain.ops.served.calls import kernel_target, served

served("ServedLayerNorm")(layer_norm.layer_norm)
served("ServedLayerNormGrads")(layer_norm.layer_norm_gradients)
served("ServedCrossEntropy")(cross_entropy.cross_entropy)
served("ServedViewProduct")(view_product.view_product)
served("ServedFormula")(strided.compute)
served("ServedDropoutMask")(dropout.draw_mask)
op("ServedDropoutSeeds")(dropout_seeds)
served("ServedResample")(resample.resample)


@op("ServedRecurrence")
def recur(*operands: Array, kind: str, reverse: bool, saves: bool) -> list[Array]:
    return recurrence.recur(kernel_target(), *operands, kind=kind, reverse=reverse, saves=saves)


@op("ServedRecurrenceGrads")
def recur_gradients(*operands: Array, kind: str, reverse: bool) -> list[Array]:
    return recurrence.recur_gradients(kernel_target(), *operands, kind=kind, reverse=reverse)
