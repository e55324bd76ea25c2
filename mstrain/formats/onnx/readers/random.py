"""Random ops. A file's `seed` is ignored, as Dropout's is: the numbers follow from the seed of `fit`."""

from mstrain import checks
from mstrain.formats.onnx import protos
from mstrain.formats.onnx.hints import FLOAT
from mstrain.formats.onnx.readers.arithmetic import cast_to
from mstrain.formats.onnx.registry import reader
from mstrain.formats.onnx.site import Site
from mstrain.graph.windows import Ints
from mstrain.ops.random import Distribution


def _drawn(builder: Site, like: str, kind: Distribution, scale: float = 1.0, offset: float = 0.0) -> str:
    y = builder.add("Random", like if builder.dtype(like) == FLOAT else cast_to(builder, like, FLOAT), kind=kind)
    y = y if scale == 1 else builder.add("Mul", y, scale)
    return builder.add("Add", y, offset) if offset else y


def _zeros(builder: Site, shape: Ints) -> str:
    return builder.add("Expand", 0.0, shape=shape)


@reader("RandomNormalLike")
def normal_like(
    builder: Site, x: str, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> str:
    return _drawn(builder, x, Distribution.NORMAL, scale, mean)


@reader("RandomNormal")
def normal(
    builder: Site, *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> str:
    return _drawn(builder, _zeros(builder, shape), Distribution.NORMAL, scale, mean)


@reader("RandomUniformLike")
def uniform_like(
    builder: Site, x: str, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> str:
    return _drawn(builder, x, Distribution.UNIFORM, high - low, low)


@reader("RandomUniform")
def uniform(
    builder: Site, *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> str:
    return _drawn(builder, _zeros(builder, shape), Distribution.UNIFORM, high - low, low)


@reader("Bernoulli")
def bernoulli(builder: Site, p: str, *, dtype: int = 0, seed: float = 0.0) -> str:
    ones = builder.add("Less", _drawn(builder, p, Distribution.UNIFORM), p)
    return cast_to(builder, ones, protos.plain_type(dtype) if dtype else builder.dtype(p))


@reader("Multinomial")
def multinomial(builder: Site, logits: str, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0) -> str:
    """The best class under Gumbel noise has the softmax's distribution."""
    count = checks.integer("sample_size", sample_size, minimum=1)
    repeated = builder.add("Expand", builder.add("Unsqueeze", logits, axes=(1,)), shape=(1, count, 1))
    waits = builder.add("Neg", builder.add("Log", _drawn(builder, repeated, Distribution.UNIFORM)))
    best = builder.add("ArgMax", builder.add("Sub", repeated, builder.add("Log", waits)), axis=2, keepdims=False)
    return cast_to(builder, best, protos.plain_type(dtype))
