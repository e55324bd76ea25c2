"""Which kernel each kernel op calls."""

from mstrain.graph.windows import Ints
from mstrain.kernels import Target
from mstrain.kernels.operators import (
    attention,
    cached_attention,
    convolution,
    cross_entropy,
    ctc,
    dequantize,
    dropout,
    embedding,
    finite,
    half_precision,
    layer_norm,
    matmul,
    normalization,
    output_layer,
    pack_weights,
    pooling,
    recurrence,
    resample,
    stream,
    strided,
    updates,
    view_product,
)
from mstrain.kernels.tensor import Tensor
from mstrain.ops.kernel_ops.calls import kernel_op, plain_kernel_op

kernel_op("KernelSteps", computed=(0,))(stream.stream)
kernel_op("KernelConv", computed=(0,))(convolution.convolve)
kernel_op("KernelConvInputGrad", computed=(0,))(convolution.input_gradient)
kernel_op("KernelConvWeightGrad", computed=(0, 1))(convolution.filter_gradient)
kernel_op("KernelConvGrads", computed=(0, 1))(convolution.gradients)
kernel_op("KernelMatMul", computed=(0,))(matmul.matmul)
kernel_op("KernelMatrixGrad", computed=(0, 1))(matmul.matrix_gradient)
kernel_op("KernelBatchedMatMul")(matmul.batched_matmul)
kernel_op("KernelPool", computed=(0,))(pooling.pool)
kernel_op("KernelMaxPoolGrad", computed=(0, 1))(pooling.max_pool_gradient)
kernel_op("KernelAvgPoolGrad")(pooling.average_pool_gradient)
kernel_op("KernelNormCoefficients")(normalization.coefficients)
kernel_op("KernelNormGradCoefficients")(normalization.gradient_coefficients)
kernel_op("KernelMovedStatistics")(normalization.moved_statistics)
kernel_op("KernelLayerNorm")(layer_norm.layer_norm)
kernel_op("KernelLayerNormGrads")(layer_norm.layer_norm_gradients)
kernel_op("KernelRMSNorm")(layer_norm.rms_norm)
kernel_op("KernelRMSNormGrads")(layer_norm.rms_norm_gradients)
kernel_op("KernelCrossEntropy")(cross_entropy.cross_entropy)
kernel_op("KernelOutputLoss")(output_layer.output_loss)
kernel_op("KernelViewProduct")(view_product.view_product)
kernel_op("KernelFormula")(strided.compute)
kernel_op("KernelCTC")(ctc.ctc)
kernel_op("KernelDropoutMask")(dropout.draw_mask)
kernel_op("KernelRandom")(dropout.draw_numbers)
kernel_op("KernelResample")(resample.resample)
kernel_op("KernelDequantize")(dequantize.dequantize)
kernel_op("KernelPackWeights")(pack_weights.pack_weights)
kernel_op("KernelLookUp")(embedding.look_up)
kernel_op("KernelSegmentSum")(embedding.segment_sum)
kernel_op("KernelSumRows")(embedding.sum_rows)
kernel_op("KernelCheckFinite")(finite.check_finite)
plain_kernel_op("KernelCachedAttention")(cached_attention.cached_attention)
plain_kernel_op("KernelRecurrence")(recurrence.recur)
plain_kernel_op("KernelRecurrenceGrads")(recurrence.recur_gradients)
plain_kernel_op("KernelAttention")(attention.attention)
plain_kernel_op("KernelAttentionGrads")(attention.attention_gradients)
plain_kernel_op("KernelPack")(half_precision.pack)
plain_kernel_op("KernelUnpack")(half_precision.unpack)


@plain_kernel_op("KernelUpdate")
def update(target: Target, accepted: Tensor, *operands: Tensor, rule: updates.UpdateRule, sizes: Ints) -> list[Tensor]:
    """The next values of the variables of several updates by one rule. `operands` are those of each in turn."""
    return updates.update(target, rule, accepted, operands, sizes)


@plain_kernel_op("KernelTableUpdate")
def update_table(
    target: Target, accepted: Tensor, places: Tensor, *operands: Tensor, rule: updates.UpdateRule, sums: int
) -> list[Tensor]:
    """The same for one update, whose operand number `sums` is a gradient as KernelSumRows gives it."""
    return updates.update_table(target, rule, accepted, places, operands, sums)
