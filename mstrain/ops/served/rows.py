"""LayerNorm, the cross-entropy, and products and formulas on views, on the kernels."""

from mstrain.kernels import cross_entropy, layer_norm, strided, view_product
from mstrain.ops.served.calls import served

served("ServedLayerNorm")(layer_norm.layer_norm)
served("ServedLayerNormGrads")(layer_norm.layer_norm_gradients)
served("ServedCrossEntropy")(cross_entropy.cross_entropy)
served("ServedViewProduct")(view_product.view_product)
served("ServedFormula")(strided.compute)
