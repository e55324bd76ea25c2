"""Single nodes of Lite's, each with its result by NumPy. Input 0 is the model's input, and the others are constants."""

from typing import NamedTuple

import numpy as np

from tests.formats.ms.files import File


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def standardized(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


class Case(NamedTuple):
    op: str
    inputs: tuple
    expected: list
    fields: dict
    in_wheel: bool

    def file(self):
        file, (x, *constants) = File(), self.inputs
        options = {"count": len(self.expected), "dtype": self.expected[0].dtype}
        outputs = file.node(self.op, file.input(x.shape, x.dtype), *constants, **options, **self.fields)
        return file.bytes(*np.ravel(outputs).tolist())

    def __str__(self):
        return "-".join([self.op, *(value for value in self.fields.values() if isinstance(value, str))])


def case(op, inputs, expected, in_wheel=True, **fields):
    """`in_wheel` is false where the 2.0 runtime lacks the op or gets it wrong."""

    def narrow(values):
        array = np.asarray(values)
        return array.astype({"int64": "int32", "float64": "float32"}.get(array.dtype.name, array.dtype))

    expected = expected if isinstance(expected, tuple) else (expected,)
    return Case(op, tuple(map(narrow, inputs)), list(map(narrow, expected)), fields, in_wheel)


def pairs(*rows):
    return {"data": [{"data": row} for row in rows]}


X, Y, CUBE, IMAGE = normal(2, 6), normal(2, 6, seed=1), normal(3, 4, 5), normal(2, 4, 4, 8)
GAIN, SHIFT, POSITIVE = normal(8), normal(8, seed=1), np.abs(X) + 0.1
DIVIDENDS, DIVISORS = np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])
NINE = np.arange(9.0).reshape(1, 3, 3, 1)
ROW = np.array([0.0, 3, 9]).reshape(1, 1, 3, 1)
ONES = {"stride": (1, 1), "dilation": (1, 1), "kernel_size": (1, 1)}
WEIGHT = normal(5, 8)

FORWARD = [
    case("Activation", [X], np.clip(X, -0.5, 1), activation_type="HARD_TANH", min_val=-0.5, max_val=1),
    case("Activation", [X * 4], np.clip(X * 4 / 6 + 0.5, 0, 1), activation_type="HSIGMOID"),
    case("Activation", [X * 4], X * 4 * np.clip(X * 4 / 6 + 0.5, 0, 1), activation_type="HSWISH"),
    case("Activation", [X], X * sigmoid(X), activation_type="SWISH"),
    case("Activation", [X], np.log1p(np.exp(X)), activation_type="SOFTPLUS"),
    case("Activation", [X], np.where(X > 0, X, 0.5 * np.expm1(X)), activation_type="ELU", alpha=0.5),
    case("Activation", [X], X * sigmoid(1.702 * X), False, activation_type="FAST_GELU"),
    case("LeakyRelu", [X], np.where(X > 0, X, 0.25 * X), False, negative_slope=0.25),
    case("MulFusion", [X, Y], np.maximum(X * Y, 0), activation_type="RELU"),
    case("SubFusion", [X, Y], np.maximum(X - Y, 0), False, activation_type="RELU"),
    case("Eltwise", [X, Y], X * Y, mode="PROD"),
    case("SquaredDifference", [X, Y], (X - Y) ** 2),
    case("FloorDiv", [DIVIDENDS, DIVISORS], np.array([3, -3, -3, 3])),
    case("FloorMod", [DIVIDENDS, DIVISORS], DIVIDENDS % DIVISORS),
    case("Mod", [DIVIDENDS, DIVISORS], np.fmod(DIVIDENDS, DIVISORS)),
    case("Round", [[0.5, 2.5, -1.6, 1.5] * 4], np.array([0.0, 2, -2, 2] * 4)),
    case("PowFusion", [X, [2.0]], (2 * X + 1) ** 2, scale=2, shift=1),
    case("ExpFusion", [X], 2 ** (3 * X + 1), False, base=2, scale=3, shift=1),
    case("Clip", [X], np.clip(X, -1, 0.5), False, min=-1, max=0.5),
    case("GLU", [X], X[:, :3] * sigmoid(X[:, 3:])),
    case("Select", [X > 0, X, Y], np.where(X > 0, X, Y), False),
    case("Cast", [X * 3, [34]], (X * 3).astype(int)),
    case("Depend", [X, Y], X, False),
    case("ScaleFusion", [CUBE, GAIN[:4], SHIFT[:4]], CUBE * GAIN[:4, None] + SHIFT[:4, None], axis=1),
    case("FullConnection", [IMAGE[:, :1, :1], WEIGHT, GAIN[:5]], IMAGE[:, 0, 0] @ WEIGHT.T + GAIN[:5], has_bias=True),
    case("FullConnection", [IMAGE[0], WEIGHT], IMAGE[0] @ WEIGHT.T, use_axis=True, axis=2),
    case("Conv2DFusion", [IMAGE, GAIN.reshape(8, 1, 1, 1)], IMAGE * GAIN, **ONES, group=0, out_channel=8, in_channel=8),
    case(
        "Conv2dTransposeFusion",
        [IMAGE, WEIGHT.T.reshape(8, 1, 1, 5)],
        np.kron(IMAGE @ WEIGHT.T, np.array([1, 0, 0, 0]).reshape(1, 2, 2, 1)),
        **ONES | {"stride": (2, 2)},
        group=1,
        pad_mode="SAME",
        pad_list=(0, 0, 0, 0),
        output_paddings=(0, 0),
    ),
    case(
        "AvgPoolFusion",
        [NINE],
        np.reshape([2, 3.5, 6.5, 8], (1, 2, 2, 1)),
        kernel_size=(2, 2),
        strides=(2, 2),
        round_mode="CEIL",
    ),
    case("MaxPoolFusion", [NINE], np.full((1, 1, 1, 1), 8.0), kernel_size=(4, 4), strides=(2, 2)),
    case("BatchNorm", [IMAGE, SHIFT, GAIN**2], (IMAGE - SHIFT) / np.sqrt(GAIN**2 + 0.01), epsilon=0.01),
    case("InstanceNorm", [IMAGE, GAIN, SHIFT], standardized(IMAGE, (1, 2), 0.01) * GAIN + SHIFT, epsilon=0.01),
    case("L2NormalizeFusion", [X], X / np.linalg.norm(X, axis=1, keepdims=True), axis=(1,), epsilon=1e-6),
    case(
        "LRN",
        [IMAGE[..., :2]],
        IMAGE[..., :2] / (1 + 0.1 * (IMAGE[..., :2] ** 2).sum(3, keepdims=True)),
        depth_radius=1,
        bias=1,
        alpha=0.1,
        beta=1,
    ),
    case("ReduceFusion", [CUBE, [1, 2]], (CUBE**2).sum((1, 2)), mode="ReduceSumSquare"),
    case("ReduceFusion", [CUBE, [0]], np.linalg.norm(CUBE, axis=0), mode="ReduceL2"),
    case(
        "ReduceFusion", [CUBE, [1]], 2 * np.abs(CUBE).sum((1, 2)), False, mode="ReduceASum", reduce_to_end=True, coeff=2
    ),
    case("ReduceFusion", [CUBE, np.zeros(0, int)], CUBE.max(), False, mode="ReduceMax"),
    case("ReduceFusion", [-POSITIVE, [0]], (-POSITIVE).max(0), False, mode="ReduceMax"),
    case("Activation", [X * 100], np.logaddexp(X * 100, 0), False, activation_type="SOFTPLUS"),
    case("ArgMaxFusion", [X], np.argsort(-X)[:, :2], axis=1, top_k=2),
    case("ArgMinFusion", [X], X.min(1), axis=1, top_k=1, out_max_value=True),
    case("TopKFusion", [X, [2]], (-np.sort(-X)[:, :2], np.argsort(-X)[:, :2]), axis=-1, largest=1),
    case("CumSum", [X, [1]], np.cumsum(X[:, ::-1], 1)[:, ::-1], reverse=True),
    case("Reshape", [CUBE, [0, -1]], CUBE.reshape(3, 20)),
    case("Stack", [X, Y], np.stack([X, Y], -1), axis=-1),
    case("Unstack", [X], tuple(X), axis=0),
    case("Split", [X], (X[:, :2], X[:, 2:]), axis=1, output_num=2, size_splits=(2, -1)),
    case("SliceFusion", [CUBE, [1, 0, 2], [-1, 2, 2]], CUBE[1:, :2, 2:4], axes=(0, 1, 2)),
    case("StridedSlice", [CUBE, [1, 1, 0], [3, 3, -1], [1, 1, 2]], CUBE[:3, 1:, :-1:2], begin_mask=1, end_mask=2),
    case("StridedSlice", [CUBE, [1, -1], [3, 0], [1, 1]], CUBE[1:3, -1], False, shrink_axis_mask=2),
    case(
        "StridedSlice",
        [CUBE, [0, 0, 1], [0, 0, 3], [1, 1, 1]],
        CUBE[..., None, 1:3],
        False,
        ellipsis_mask=1,
        new_axis_mask=2,
    ),
    case("StridedSlice", [X, [0, -1], [2, 0], [1, -2]], X[:, ::-2], False, end_mask=2),
    case("PadFusion", [X, [[0, 0], [1, 2]]], np.pad(X, [(0, 0), (1, 2)], "reflect"), padding_mode="REFLECT"),
    case("TileFusion", [X, [2]], np.tile(X, (2, 1))),
    case("BroadcastTo", [X[:, :1]], np.tile(X[:, :1], (1, 4)), False, shape=(-1, 4)),
    case("Fill", [[2.0], [2, 3]], np.full((2, 3), 2.0)),
    case("ZerosLike", [X], 0 * X),
    case("Size", [X], np.array(12)),
    case("OneHot", [[0, -1, 2], [3], [1.0], [0.0]], np.diag([1.0, 0, 1]), axis=-1),
    case("ReverseV2", [X], X[:, ::-1], axis=(1,)),
    case("GatherNd", [X, [[1, 2], [0, 5]]], X[[1, 0], [2, 5]]),
    case("GatherD", [X, [1], [[0, 0], [2, 1]]], np.take_along_axis(X, np.array([[0, 0], [2, 1]]), 1)),
    case("ScatterNd", [[[2], [0]], X, [3, 6]], np.stack([X[1], 0 * X[0], X[0]])),
    case("Triu", [CUBE, [1]], np.triu(CUBE, 1), False),
    case("Crop", [CUBE, CUBE[:, :2, :3]], CUBE[:, 1:3, 1:4], False, axis=1, offsets=(1,)),
    case("DepthToSpace", [IMAGE], IMAGE.reshape(2, 4, 4, 2, 2, 2).swapaxes(2, 3).reshape(2, 8, 8, 2), block_size=2),
    case(
        "SpaceToDepth",
        [IMAGE],
        IMAGE.reshape(2, 2, 2, 2, 2, 8).swapaxes(2, 3).reshape(2, 2, 2, 32),
        block_size=2,
        format="NHWC",
    ),
    case(
        "SpaceToBatchND",
        [IMAGE],
        np.concatenate([IMAGE[:, ::2], IMAGE[:, 1::2]]),
        block_shape=(2, 1),
        paddings=pairs((0, 0), (0, 0)),
    ),
    case(
        "BatchToSpaceND",
        [IMAGE],
        IMAGE.swapaxes(0, 1).reshape(1, 8, 4, 8)[:, 1:],
        False,
        block_shape=(2, 1),
        crops=pairs((1, 0), (0, 0)),
    ),
    case("Resize", [IMAGE, [1.0, 2, 3, 1]], IMAGE.repeat(2, 1).repeat(3, 2), method="NEAREST"),
    case(
        "Resize",
        [ROW, [1, 5]],
        np.reshape([0, 1.5, 3, 6, 9], (1, 1, 5, 1)),
        False,
        method="LINEAR",
        coordinate_transform_mode="ALIGN_CORNERS",
    ),
]
