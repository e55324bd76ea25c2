"""How each Lite op that has a counterpart maps to it, attribute by attribute. Reader and writer both go by this table.

Other ops are taken apart in `reader.expansions` on the way in, and in `writer.lowerings` on the way out.
"""

from collections import defaultdict

from mstrain.formats.ms.rules import EnumField, Field, Input, OpMapping, Pads2D, SpaceSizes, TargetType, When
from mstrain.graph import Node
from mstrain.graph.enums import Activation, FilterLayout, PadMode, Reduction, Rounding
from mstrain.ops import attributes
from mstrain.ops.images.resize import Coordinates, Interpolation, Nearest
from mstrain.ops.recurrent import Direction
from mstrain.ops.shapes import as_ints


def _single(values: tuple[int, ...]) -> int:
    if len(values) > 1:
        raise ValueError(f"expected one axis, got {values[:8]}")
    return values[0] if values else -1


def _pair(values: tuple[int, ...]) -> tuple[int, ...]:
    return values or (1, 1)


def _complement(share: float) -> float:
    return 1 - share


def _four(values: tuple[int, ...]) -> tuple[int, ...]:
    return _pair(values) * 2


_OSI = When({}, {"filter_layout": FilterLayout.OSI})
_GROUPS = Field("groups", "group")
_CONV = (
    _OSI,
    _GROUPS,
    Field("strides", "stride", lambda s: s[-2:], _pair),
    Field("dilations", "dilation", outward=_pair),
)
# These ops take the last two strides, and the first two of four dilations.
_CONV_GRAD = (
    _OSI,
    _GROUPS,
    Field("strides", "stride", lambda s: s[-2:], _pair),
    Field("dilations", "dilation", lambda d: d[:2], _four),
    Pads2D("pad_list", same=False),
)
_WINDOW = (Field("window", "kernel_size", lambda k: k[-2:]), Field("strides", "strides", lambda s: s[-2:], _pair))
_POOL = (
    *_WINDOW,
    Pads2D("pad"),
    EnumField("rounding", "round_mode", {"FLOOR": Rounding.FLOOR, "CEIL": Rounding.CEIL_ALL}),
)
_AXIS, _EPSILON, _ALPHA = Field("axis"), Field("epsilon"), Field("alpha")
_KEEP = Field("rate", "keep_prob", _complement, _complement)
_REDUCTION = EnumField("reduction", "reduction", {"REDUCTION_SUM": "sum", "MEAN": "mean", "NONE": "none"})
_REDUCE_MODES = {f"Reduce{kind.title()}": kind for kind in Reduction if kind != Reduction.ANY}
PAD_MODES = {"CONSTANT": PadMode.CONSTANT, "REFLECT": PadMode.REFLECT, "SYMMETRIC": PadMode.SYMMETRIC}


def _kinds(**kinds: Activation) -> EnumField:
    return EnumField("kind", "activation_type", kinds)


_RELUS = _kinds(RELU=Activation.RELU, RELU6=Activation.RELU6, HSWISH=Activation.HARD_SWISH)
_SIGMOIDS = _kinds(SIGMOID=Activation.SIGMOID, TANH=Activation.TANH)
_SLOPED = _kinds(LEAKY_RELU=Activation.LEAKY_RELU, ELU=Activation.ELU)
_HARD_SIGMOID = When({"activation_type": "HSIGMOID"}, {"kind": Activation.HARD_SIGMOID, "alpha": 1 / 6, "beta": 0.5})

_DIRECTIONS = EnumField("direction", "bidirectional", {False: Direction.FORWARD, True: Direction.BIDIRECTIONAL})
_COORDINATE_MODES = (Coordinates.ASYMMETRIC, Coordinates.ALIGN_CORNERS, Coordinates.HALF_PIXEL)
"""Lite clamps a negative half-pixel coordinate to 0, which changes only a cubic result."""
_ABSENT = 99
"""The position of an input that Lite's op does not have."""


def _coordinates(*members: Coordinates) -> EnumField:
    return EnumField("coordinates", "coordinate_transform_mode", {member.name: member for member in members})


def _resize(mode: Interpolation, *rules: EnumField | Field | When) -> OpMapping:
    method = When({"method": mode.name}, {"mode": mode, "axes": (1, 2)})
    return OpMapping("Resize", "Resize", Input("sizes", 1), method, *rules)


def _nearest(coordinates: Coordinates, nearest: Nearest) -> OpMapping:
    """Lite's rounding follows from its coordinates, whatever `nearest_mode` says."""
    rounding = When({"coordinate_transform_mode": coordinates.name}, {"coordinates": coordinates, "nearest": nearest})
    return _resize(Interpolation.NEAREST, rounding)


_SAME_NAME = """
Abs AddN Ceil Cos Equal Erf Floor FloorDiv FloorMod Greater GreaterEqual IsFinite Less LessEqual Log Log1p Maximum Minimum
Mod Neg NotEqual Reciprocal Round Rsqrt Shape Sin Sqrt Square BiasAdd
"""

ROWS = (
    *(OpMapping(name, name) for name in _SAME_NAME.split()),
    *(OpMapping(f"{name}Fusion", name) for name in ("Add", "Sub", "Mul", "Div")),
    *(OpMapping(f"Logical{name}", name) for name in ("And", "Or", "Not")),
    OpMapping("RealDiv", "Div"),
    OpMapping("ExpFusion", "Exp"),
    OpMapping("PowFusion", "Pow"),
    OpMapping("Select", "Where"),
    OpMapping("Where", "Where"),
    OpMapping("Cast", "Cast", TargetType(), inputs=(0,)),
    # Activations
    OpMapping("Activation", "Activation", _RELUS),
    OpMapping("Activation", "Activation", _SIGMOIDS),
    OpMapping("Activation", "Activation", _SLOPED, _ALPHA),
    OpMapping("Activation", "Activation", _HARD_SIGMOID),
    OpMapping("Activation", "Activation", _kinds(SWISH=Activation.SWISH, SOFTPLUS=Activation.SOFTPLUS)),
    OpMapping("Activation", "Activation", _kinds(GELU=Activation.GELU), When({"approximate": False}, {})),
    OpMapping("Activation", "Activation", _kinds(GELU=Activation.GELU_TANH), When({"approximate": True}, {})),
    OpMapping("LeakyRelu", "Activation", When({}, {"kind": Activation.LEAKY_RELU}), Field("alpha", "negative_slope")),
    OpMapping("Elu", "Activation", When({}, {"kind": Activation.ELU}), _ALPHA),
    OpMapping("PReLUFusion", "PRelu"),
    OpMapping("Softmax", "Softmax", Field("axis", "axis", _single, as_ints)),
    OpMapping("LogSoftmax", "LogSoftmax", _AXIS),
    OpMapping("Dropout", "Dropout", _KEEP, outputs=(0,)),
    # Layers
    OpMapping("Conv2DFusion", "Conv", *_CONV, Pads2D("pad_list")),
    OpMapping(
        "Conv2dTransposeFusion",
        "ConvTranspose",
        *_CONV,
        Pads2D("pad_list"),
        Field("output_pads", "output_paddings", outward=lambda pads: pads or (0, 0)),
    ),
    OpMapping("MatMulFusion", "MatMul", Field("transpose_a"), Field("transpose_b")),
    OpMapping("MaxPoolFusion", "MaxPool", *_POOL),
    OpMapping("AvgPoolFusion", "AvgPool", *_POOL),
    OpMapping("FusedBatchNorm", "BatchNorm", _EPSILON, Field("momentum"), inputs=(0, 1, 2, 3, 4), outputs=(0,)),
    OpMapping("LayerNormFusion", "LayerNorm", Field("axis", "begin_norm_axis"), _EPSILON),
    OpMapping("Gather", "Gather", Input("axis", 2, scalar=True)),
    OpMapping("LSTM", "LSTM", _DIRECTIONS, inputs=(0, 1, 2, 3, _ABSENT, 4, 5)),
    OpMapping("GRU", "GRU", _DIRECTIONS, inputs=(0, 1, 2, 3, 5, 4)),
    _resize(Interpolation.LINEAR, _coordinates(*_COORDINATE_MODES)),
    _resize(Interpolation.CUBIC, _coordinates(*_COORDINATE_MODES[:2]), Field("cubic_slope", "cubic_coeff")),
    _nearest(Coordinates.ASYMMETRIC, Nearest.FLOOR),
    _nearest(Coordinates.HALF_PIXEL, Nearest.FLOOR),
    _nearest(Coordinates.ALIGN_CORNERS, Nearest.ROUND_PREFER_CEIL),
    # Indexing
    OpMapping("GatherNd", "GatherND"),
    OpMapping("GatherD", "GatherElements", Input("axis", 1, scalar=True)),
    OpMapping("ScatterNdUpdate", "ScatterND", When({}, {"reduction": "none"})),
    OpMapping("TensorScatterAdd", "ScatterND", When({}, {"reduction": "add"})),
    OpMapping("ScatterElements", "ScatterElements", _AXIS, When({}, {"reduction": "none"})),
    OpMapping("TopKFusion", "TopK", Input("count", 1, scalar=True), _AXIS, When({}, {"largest": True})),
    OpMapping(
        "CumSum",
        "Accumulate",
        Input("axis", 1, scalar=True),
        Field("exclusive"),
        Field("reverse"),
        When({}, {"kind": Reduction.SUM}),
    ),
    OpMapping("ReverseSequence", "ReverseSequence", Field("time_axis", "seq_dim"), Field("batch_axis", "batch_dim")),
    # Reductions and shapes
    OpMapping(
        "ReduceFusion",
        "Reduce",
        EnumField("kind", "mode", _REDUCE_MODES),
        Field("keepdims", "keep_dims"),
        Input("axes", 1),
    ),
    OpMapping(
        "All", "Reduce", When({}, {"kind": Reduction.ALL}), Field("keepdims", "keep_dims", bool), Input("axes", 1)
    ),
    *(
        OpMapping(
            f"{name}Fusion", name, _AXIS, Field("keepdims", "keep_dims"), When({"top_k": 1, "out_max_value": False}, {})
        )
        for name in ("ArgMax", "ArgMin")
    ),
    OpMapping("Reshape", "Reshape", Input("shape", 1), When({}, {"copy_zeros": True})),
    OpMapping("Flatten", "Flatten", _AXIS),
    OpMapping("Squeeze", "Squeeze", Field("axes", "axis", outward=as_ints)),
    OpMapping("Unsqueeze", "Unsqueeze", Field("axes", "axis", outward=as_ints)),
    OpMapping("ExpandDims", "Unsqueeze", Input("axes", 1)),
    OpMapping("Transpose", "Transpose", Input("perm", 1)),
    OpMapping("Concat", "Concat", _AXIS),
    OpMapping("Split", "Split", _AXIS, Field("sizes", "size_splits"), Field("count", "output_num")),
    OpMapping("TileFusion", "Tile", Input("repeats", 1)),
    # Gradients
    OpMapping("Conv2DBackpropInputFusion", "ConvInputGrad", *_CONV_GRAD, SpaceSizes("sizes"), inputs=(0, 1)),
    OpMapping("Conv2DBackpropFilterFusion", "ConvWeightGrad", *_CONV_GRAD, SpaceSizes("window"), inputs=(0, 1)),
    OpMapping("ActivationGrad", "ActivationGrad", _RELUS, inputs=(0, 1)),
    OpMapping("ActivationGrad", "ActivationGrad", _SIGMOIDS, inputs=(1, 0)),
    OpMapping("ActivationGrad", "ActivationGrad", _SLOPED, _ALPHA, inputs=(0, 1)),
    OpMapping("ActivationGrad", "ActivationGrad", _HARD_SIGMOID, inputs=(0, 1)),
    OpMapping("ActivationGrad", "ActivationGrad", _kinds(GELU=Activation.GELU), inputs=(0, 1)),
    OpMapping("BiasAddGrad", "BiasGrad"),
    OpMapping("MaxPoolGrad", "MaxPoolGrad", *_WINDOW, Pads2D(""), inputs=(2, 0)),
    OpMapping("AvgPoolGrad", "AvgPoolGrad", *_WINDOW, Pads2D(""), inputs=(2,)),
    OpMapping("BatchNormGrad", "BatchNormGrad", _EPSILON, Field("training", "is_training"), inputs=(0, 1, 2, 3, 4)),
    OpMapping(
        "LayerNormGrad",
        "LayerNormGrad",
        Field("axis", "begin_norm_axis"),
        When({}, {"epsilon": 1e-12}),
        inputs=(1, 0, 4, 3, 2),
    ),
    OpMapping("DropoutGrad", "DropoutGrad", _KEEP),
    OpMapping("UnsortedSegmentSum", "SegmentSum", Input("count", 2, scalar=True)),
    *(OpMapping(name, name, inputs=(1, 0)) for name in ("AbsGrad", "SqrtGrad", "RsqrtGrad")),
    *(OpMapping(name, name, inputs=(2, 0, 1)) for name in ("MaximumGrad", "MinimumGrad")),
    OpMapping("LogGrad", "Div"),
    OpMapping("NegGrad", "Neg", inputs=(0,)),
    OpMapping("FlattenGrad", "Reshape", Input("shape", 1)),
    # Losses
    OpMapping("SoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropy"),
    OpMapping("SparseSoftmaxCrossEntropyWithLogits", "SparseCrossEntropy", When({"is_grad": False}, {})),
    OpMapping("SparseSoftmaxCrossEntropyWithLogits", "SparseCrossEntropyGrad", When({"is_grad": True}, {})),
    OpMapping("SigmoidCrossEntropyWithLogits", "SigmoidCrossEntropy"),
    OpMapping("SigmoidCrossEntropyWithLogitsGrad", "SigmoidCrossEntropyGrad"),
    OpMapping("SmoothL1Loss", "SmoothL1", Field("beta")),
    OpMapping("SmoothL1LossGrad", "SmoothL1Grad", Field("beta")),
    OpMapping("BinaryCrossEntropy", "BinaryCrossEntropy", _REDUCTION),
    OpMapping("BinaryCrossEntropyGrad", "BinaryCrossEntropyGrad", _REDUCTION),
    OpMapping("NLLLoss", "NegativeLogLikelihood", _REDUCTION),
    OpMapping("NLLLossGrad", "NegativeLogLikelihoodGrad", _REDUCTION),
    # Optimizers
    OpMapping("SGD", "SGD", Field("nesterov"), Field("dampening"), Field("weight_decay"), inputs=(0, 1, 2, 3, 4, 5)),
    OpMapping("ApplyMomentum", "SGD", Field("nesterov", "use_nesterov"), inputs=(0, 3, 2, 1, 4)),
    OpMapping("Adam", "Adam", Field("nesterov", "use_nesterov"), inputs=(0, 9, 5, 1, 2, 6, 7, 8, 3, 4)),
    OpMapping("AdamWeightDecay", "Adam", inputs=(0, 8, 3, 1, 2, 4, 5, 6, _ABSENT, _ABSENT, 7)),
)

BY_PRIMITIVE: dict[str, list[OpMapping]] = defaultdict(list)
BY_OP: dict[str, list[OpMapping]] = defaultdict(list)
for _row in ROWS:
    BY_PRIMITIVE[_row.lite].append(_row)
    BY_OP[_row.op].append(_row)


def row_for(node: Node, primitive: str = "") -> OpMapping | None:
    """The first row that can write `node`, as the given `primitive` if there is one."""
    attrs = attributes(node)
    rows = (row for row in BY_OP.get(node.op, ()) if primitive in ("", row.lite))
    return next((row for row in rows if all(rule.fits_attrs(attrs) for rule in row.rules)), None)
