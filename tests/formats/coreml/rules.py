"""What Core ML demands of a NeuralNetwork file before it runs it. Most of these rules are those of Apple's validator."""

import math

# The least and the most inputs. Any other layer takes one, and a broadcasting one two.
INPUTS = {
    "loadConstantND": (0, 0),
    "whereBroadcastable": (3, 3),
    "concatND": (2, math.inf),
    "rangeDynamic": (0, 3),
    **dict.fromkeys(["gather", "gatherND", "gatherAlongAxis", "reshapeLike", "reshapeDynamic"], (2, 2)),
    **dict.fromkeys(["logicalAnd", "logicalOr", "logicalXor"], (2, 2)),
    **dict.fromkeys(["equal", "notEqual", "lessThan", "lessEqual", "greaterThan", "greaterEqual"], (1, 2)),
    **dict.fromkeys(["batchedMatmul", "constantPad", "tile"], (1, 2)),
}
LEAST_RANK = {"convolution": 4, "pooling": 4, "padding": 2, "embeddingND": 2}
LEAST_RANK |= dict.fromkeys(["batchnorm", "lrn", "upsample", "resizeBilinear"], 3)
KEEP_RANK = {*LEAST_RANK, "unary", "topK", "constantPad", "rankPreservingReshape"}
NOT_EMPTY = {
    "transpose": ["axes"],
    "expandDims": ["axes"],
    "squeeze": ["axes"],
    "loadConstantND": ["shape"],
    "sliceStatic": ["beginIds", "beginMasks", "endIds", "endMasks", "strides"],
    **{kind: ["targetShape"] for kind in ("reshapeStatic", "broadcastToStatic", "rankPreservingReshape")},
}
WITH_AXIS = {"concatND", "softmaxND", "splitND", "flattenTo2D", "topK", "argMax", "argMin"}


def all_layers(network):
    for layer in network.layers:
        yield layer
        for side in (layer.branch.ifBranch, layer.branch.elseBranch) if layer.HasField("branch") else ():
            yield from all_layers(side)


def check_model(model):
    """The rules that need no inputs."""
    network, description = model.neuralNetwork, model.description
    layers, inputs = list(all_layers(network)), {feature.name for feature in description.input}
    assert model.specificationVersion in (4, 5) and network.arrayInputShapeMapping == 1 and network.layers
    assert len({layer.name for layer in layers}) == len(layers), "two layers have one name"
    assert inputs <= {name for layer in layers for name in layer.input}, "no layer reads an input"
    for feature in description.input:
        array = feature.type.multiArrayType
        assert 1 <= len(array.shape) <= 5 and len(array.shapeRange.sizeRanges) in (0, len(array.shape))
    made = _check_network(network, inputs, model.specificationVersion) - inputs
    assert description.output and made >= {feature.name for feature in description.output}


def _check_network(network, given, version):
    """Returns the blobs that exist after it."""
    blobs = set(given)
    for layer in network.layers:
        kind = layer.WhichOneof("layer")
        assert blobs >= set(layer.input), f"{layer.name} reads what nothing has written"
        assert kind == "copy" or blobs.isdisjoint(layer.output), f"{layer.name} writes a blob again"
        if kind == "branch":
            assert len(layer.input) == 1 and not layer.output and layer.branch.ifBranch.layers
            first, second = (
                _check_network(side, blobs, version) for side in (layer.branch.ifBranch, layer.branch.elseBranch)
            )
            blobs |= first & second
        else:
            _check_layer(layer, kind, getattr(layer, kind), version)
            blobs.update(layer.output)
    return blobs


def _check_layer(layer, kind, p, version):
    least, most = INPUTS.get(kind, (2, 2) if kind.endswith("Broadcastable") else (1, 1))
    assert least <= len(layer.input) <= most, layer.name
    assert len(layer.output) == {"topK": 2, "splitND": len(getattr(p, "splitSizes", ()))}.get(kind, 1), layer.name
    assert all(getattr(p, field) for field in NOT_EMPTY.get(kind, ())), layer.name
    assert len(layer.inputTensor) in (0, len(layer.input)) and len(layer.outputTensor) in (0, len(layer.output))
    is_new = kind == "cumSum" or (kind == "tile" and layer.input[1:]) or (kind == "upsample" and p.linearUpsampleMode)
    assert version == 5 or not is_new, layer.name
    if kind == "rankPreservingReshape":
        assert [tensor.rank for tensor in (*layer.inputTensor, *layer.outputTensor)] == [len(p.targetShape)] * 2
    elif kind == "clip":
        assert p.minVal <= p.maxVal
    elif kind == "constantPad" and len(layer.input) == 1:
        assert p.padAmounts and len(p.padAmounts) % 2 == 0
    elif kind == "padding":
        assert len(p.paddingAmounts.borderAmounts) in (0, 2) and p.WhichOneof("PaddingType")
    elif kind == "upsample":
        assert len(p.scalingFactor) == 2 and not (p.mode == p.NN and p.linearUpsampleMode)


def check_ranks(layer, inputs, outputs):
    """The rules on the ranks that a layer's blobs have when it runs."""
    kind = layer.WhichOneof("layer")
    assert all(1 <= x.ndim <= 5 and x.size for x in outputs), layer.name
    for stated, blobs in ((layer.inputTensor, inputs), (layer.outputTensor, outputs)):
        assert [tensor.rank for tensor in stated] in ([], [x.ndim for x in blobs]), layer.name
    if kind in KEEP_RANK:
        assert inputs[0].ndim == outputs[0].ndim >= LEAST_RANK.get(kind, 1), layer.name
    if kind in WITH_AXIS:
        assert -inputs[0].ndim <= getattr(layer, kind).axis < inputs[0].ndim, layer.name
