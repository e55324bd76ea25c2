"""Judging a training export."""

import numpy as np

import mstrain
from mstrain.formats.ms import wire
from tests.formats.ms.models import assert_same_outputs, export
from tests.formats.ms.runtime_rules import op_of

# The ops with a kernel in Lite 2.7's fp32_grad folder and an attribute reader, and the forward ops that we write.
RUNTIME_OPS = """
AbsGrad ActivationGrad Adam ApplyMomentum Assign AvgPoolGrad BatchNormGrad BiasAddGrad Conv2DBackpropFilterFusion
Conv2DBackpropInputFusion Dropout DropoutGrad LayerNormGrad MaxPoolGrad SGD SigmoidCrossEntropyWithLogits
SigmoidCrossEntropyWithLogitsGrad SmoothL1Loss SmoothL1LossGrad SoftmaxCrossEntropyWithLogits
SparseSoftmaxCrossEntropyWithLogits UnsortedSegmentSum
Abs Activation AddFusion AddN AvgPoolFusion BiasAdd Cast Concat Conv2DFusion Conv2dTransposeFusion DivFusion Equal Erf
ExpFusion Flatten FusedBatchNorm Gather Greater GreaterEqual LayerNormFusion Less LessEqual Log LogicalAnd LogicalNot
LogicalOr LogSoftmax MatMulFusion Maximum MaxPoolFusion Minimum MulFusion Neg NotEqual PadFusion PowFusion Reciprocal
ReduceFusion Reshape Resize Rsqrt Select Softmax Split Sqrt Square Squeeze StridedSlice SubFusion TensorScatterAdd
TileFusion Transpose Unsqueeze
"""


def assert_fits_lites_runtime(path, predictions):
    """Its ops exist, and the node names lead Lite to the predictions."""
    model = wire.decode(path.read_bytes())
    nodes, names = model["nodes"], [tensor["name"] for tensor in model["allTensors"]]
    assert {op_of(node) for node in nodes} <= set(RUNTIME_OPS.split())
    assert (len(set(names)), len({node["name"] for node in nodes})) == (len(names), len(nodes))
    outside = {i for node in nodes if "_loss_fn" not in node["name"] for i in node["outputIndex"]}
    read = {names[i] for node in nodes if "_loss_fn" in node["name"] for i in node["inputIndex"] if i in outside}
    assert read == set(predictions)


def assert_goes_on_training(model, batches, path):
    """After the first batch, the model and its training export take the same steps."""
    model.train_step(*batches[0])
    adapted = export(model, path, training=True)
    assert_fits_lites_runtime(path, [spec.name for spec in model.outputs])
    stored = mstrain.Model.load(path)
    inputs = [x if isinstance(x, tuple) else (x,) for x, _ in batches]
    assert_same_outputs(stored(*adapted(*inputs[0])), model(*inputs[0]))
    before = model.get_weights()
    ours = [model.train_step(x, y) for x, (_, y) in zip(inputs[1:], batches[1:])]
    theirs = [stored.train_step(tuple(adapted(*x)), y) for x, (_, y) in zip(inputs[1:], batches[1:])]
    np.testing.assert_allclose(theirs, ours, rtol=1e-4)
    moved, found = model.get_weights(), stored.get_weights()
    names = [name for name in moved if (moved[name] != before[name]).any()]
    # A filter is stored in Lite's order.
    errors = [
        found[n]
        - (
            np.moveaxis(moved[n], 1, -1)
            if found[n].shape != moved[n].shape or _turned(found[n], moved[n])
            else moved[n]
        )
        for n in names
    ]
    assert norm(errors) <= 1e-4 * norm(moved[name] for name in names)
    return stored


def _turned(found, weight):
    other = np.moveaxis(weight, 1, -1) if weight.ndim > 2 else weight
    return other.shape == found.shape and weight.ndim > 2 and norm([found - other]) < norm([found - weight])


def norm(arrays):
    return np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays))
