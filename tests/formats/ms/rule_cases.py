"""ONNX models whose plain translation breaks a rule of Lite's runtimes."""

import numpy as np

from tests.formats.export_cases import Case
from tests.formats.ms.cases import normal


def images(body, dims, *shapes, **tensors):
    """A graph from `x` to `y`, both of the rank of `dims`."""
    text = f"(float[{dims}] x) => (float[{', '.join('?' * (dims.count(',') + 1))}] y) {{ {body} }}"
    return Case(text, [(normal(*shape),) for shape in shapes], tensors)


def weight(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def resize(options, *, rank=4, **target):
    inputs = "x, , scales" if "scales" in target else "x, , , sizes"
    shapes = [(2, 3, *sizes[: rank - 2]) for sizes in ((5, 7), (33, 18), (3, 4))]
    axes = list(range(2, rank))
    return images(f"y = Resize <{options}, axes = {axes}> ({inputs})", "N, 3, H, W"[: 3 * rank - 2], *shapes, **target)


ANY_IMAGE = "N, 4, H, W", (1, 4, 1, 1), (2, 4, 2, 9), (3, 4, 21, 16)
STATISTICS = {"s": 1 + normal(8) ** 2, "o": normal(8), "m": normal(8, seed=1), "v": 1 + normal(8, seed=2) ** 2}

TIED = {
    "pyramid": images(
        """a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = Conv <strides = [4, 4]> (x, w)
        c = GlobalAveragePool (b)
        y = Add (a, c)""",
        "1, 32, 32, 32",
        (1, 32, 32, 32),
        w=weight(32, 32, 3, 3),
    ),
    "autoencoder": images(
        "a = Gemm <transB = 1> (x, w) b = Tanh (a) y = MatMul (b, w)", "N, 20", (1, 20), (3, 20), w=weight(9, 20)
    ),
    "grouped autoencoder": images(
        "a = Conv <group = 2> (x, w) b = Tanh (a) y = ConvTranspose <group = 2> (b, w)",
        "N, 4, H, W",
        (2, 4, 6, 5),
        w=weight(6, 2, 3, 3),
    ),
    "filter before two norms": images(
        """a = Conv (x, w)
        b = BatchNormalization (a, s, o, m, v)
        n = Neg (x)
        c = Conv (n, w)
        d = BatchNormalization (c, v, m, o, s)
        y = Mul (b, d)""",
        "N, 4, H, W",
        (2, 4, 6, 5),
        w=weight(8, 4, 3, 3),
        **STATISTICS,
    ),
    "filter that is a matrix too": images(
        "a = Conv (x, w) matrix = Reshape (w, flat) y = MatMul (a, matrix)",
        "N, 4, 7, 8",
        (2, 4, 7, 8),
        w=weight(6, 4, 2, 3),
        flat=[6, 24],
    ),
}

OTHERS = {
    "prelu": images(
        "a = Conv (x, w) b = PRelu (a, slope) y = Conv (b, u)",
        "N, 4, 8, 8",
        (2, 4, 8, 8),
        w=weight(8, 4, 3, 3),
        slope=normal(8, 1, 1),
        u=weight(5, 8, 3, 3),
    ),
    "pads as long as the window": images(
        "y = Conv <pads = [1, 1, 1, 1]> (x, w)", "1, 16, 13, 14", (1, 16, 13, 14), w=weight(32, 16, 1, 3)
    ),
    "image between two taps": images(
        "y = Conv <pads = [2, 2, 2, 2], dilations = [4, 4]> (x, w)", *ANY_IMAGE, w=weight(16, 4, 2, 2)
    ),
    "border wider than the result": images(
        "y = Conv <pads = [4, 4], dilations = [4]> (x, w)", "1, 2, 2", (1, 2, 2), w=weight(16, 2, 3)
    ),
    "depthwise border": images("y = Conv <pads = [3, 3, 3, 3], group = 4> (x, w)", *ANY_IMAGE, w=weight(4, 1, 7, 7)),
    "transposed depthwise border": images(
        "y = ConvTranspose <pads = [3, 3, 3, 3], group = 4> (x, w)", *ANY_IMAGE, w=weight(4, 1, 7, 7)
    ),
    "same pads of a long window": images(
        'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)', *ANY_IMAGE, w=weight(3, 4, 7, 8)
    ),
    "lower same pads": images(
        'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 3]> (x, w)', *ANY_IMAGE, w=weight(3, 4, 3, 4)
    ),
    "pool with lower same pads": images(
        'y = AveragePool <auto_pad = "SAME_LOWER", kernel_shape = [3, 4], strides = [2, 3]> (x)', *ANY_IMAGE
    ),
    "pool that rounds up into its pads": images(
        """y = AveragePool <
            kernel_shape = [2, 3], strides = [2, 3], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1
        > (x)""",
        *ANY_IMAGE,
    ),
    "view of the input with two readers": images(
        "flat = Reshape (x, rows) mean = ReduceMean (flat, last) y = Sub (flat, mean)",
        *ANY_IMAGE,
        rows=[0, 2, 2, -1],
        last=[3],
    ),
    "unwanted result": images(
        """unwanted, a = Split <axis = 1, num_outputs = 2> (x)
        sizes = Shape (a)
        floats = Cast <to = 1> (sizes)
        total = ReduceSum (floats)
        y = Mul (a, total)""",
        *ANY_IMAGE,
    ),
    "short layer norm": images("y = LayerNormalization (x, scale)", "N, T, 5", (3, 200, 5), scale=normal(5)),
    "cosine": images("a = Mul (x, three) y = Cos (a)", "N, T", (3, 200), three=np.float32(3)),
    "mask of bytes": images(
        "a = Mul (x, large) whole = Cast <to = 7> (a) mask = Cast <to = 2> (whole) y = Cast <to = 1> (mask)",
        *ANY_IMAGE,
        large=np.float32(200),
    ),
    "buckets of distances": Case(
        "(float[N, T] x) => (int32[N, T] y) { a = Log (x) b = Div (a, base) c = Mul (b, count) y = Cast <to = 6> (c) }",
        [(np.arange(8, 136, dtype=np.float32)[None] / 8,)],
        {"base": np.float32(np.log(16)), "count": np.float32(8)},
    ),
    "cubic resize": resize('mode = "cubic"', scales=np.float32([1.5, 0.7])),
    "cubic resize within the image": resize('mode = "cubic", exclude_outside = 1', sizes=[9, 4]),
    "nearest resize": resize('mode = "nearest"', scales=np.float32([0.5, 2.5])),
    "linear resize to one cell": resize(
        'mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"', sizes=[1, 6]
    ),
    "symmetric resize": resize(
        'mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric"', scales=np.float32([1.5, 0.6])
    ),
    "resize of a signal": resize('mode = "linear"', rank=3, scales=np.float32([2])),
}

RULE_CASES = TIED | OTHERS
