"""Ops that reduce over axes."""

import jax
import jax.numpy as jnp
import numpy as np

from mstrain import checks
from mstrain.graph.enums import Reduction
from mstrain.graph.windows import Ints
from mstrain.ops.axes import ALONG_AXIS, Attributes, reducing
from mstrain.ops.elementwise import absolute
from mstrain.ops.registry import Array, namespace, op
from mstrain.ops.shapes import as_ints

_EXTREMES = (Reduction.MAX, Reduction.MIN)


def extreme(dtype: np.dtype, highest: bool) -> float:
    """The highest or lowest value of a type."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    if dtype.kind == "b":
        return highest
    return np.inf if highest else -np.inf


def root(total: Array, order: int) -> Array:
    """The root of a sum of powers, with PyTorch's gradient of 0 where the sum is 0."""
    if order == 1:
        return total
    positive = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(positive) if order == 2 else positive ** (1 / order))


def _reduce_dtypes(attrs: Attributes) -> tuple:
    return (bool,) if attrs["kind"] in (Reduction.ALL, Reduction.ANY) else (0,)


@op("Reduce", host=True, axes=reducing("axes"), dtypes=_reduce_dtypes)
def reduce(x: Array, *, kind: str, axes: Ints = (), keepdims: bool = False) -> Array:
    """Without `axes`, over all of them."""
    function = getattr(namespace(x), checks.member("kind", kind, Reduction))
    start = {"initial": extreme(x.dtype, kind == Reduction.MIN)} if not x.size and kind in _EXTREMES else {}
    result = function(x, axis=as_ints(axes) or None, keepdims=keepdims, **start)
    return result if kind in (Reduction.ALL, Reduction.ANY) else result.astype(x.dtype)


@op("ArgMax", axes=reducing("axis"), dtypes=(np.int32,))
def arg_max(x: Array, *, axis: int, keepdims: bool = False) -> Array:
    return jnp.argmax(x, axis, keepdims=keepdims)


@op("ArgMin", axes=reducing("axis"), dtypes=(np.int32,))
def arg_min(x: Array, *, axis: int, keepdims: bool = False) -> Array:
    return jnp.argmin(x, axis, keepdims=keepdims)


@op("Norm", axes=reducing("axes"))
def norm(x: Array, *, order: int = 2, axes: Ints = (), keepdims: bool = False) -> Array:
    """`sum(abs(x) ** order) ** (1 / order)`."""
    powers = absolute(x) ** checks.integer("order", order, minimum=1)
    return root(reduce(powers, kind=Reduction.SUM, axes=axes, keepdims=keepdims), order)


@op("LogSumExp", axes=reducing("axes"))
def log_sum_exp(x: Array, *, axes: Ints = (), keepdims: bool = False) -> Array:
    return jax.nn.logsumexp(x, as_ints(axes) or None, keepdims=keepdims)


@op("Accumulate", axes=ALONG_AXIS)
def accumulate(x: Array, *, kind: str, axis: int, exclusive: bool = False, reverse: bool = False) -> Array:
    """The running sum or product. With `exclusive`, each leaves out its own element."""
    adds = checks.choice("kind", kind, (Reduction.SUM, Reduction.PROD)) == Reduction.SUM
    axis = range(x.ndim)[axis]
    if exclusive:
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        x = jax.lax.pad(x, x.dtype.type(not adds), [shift if other == axis else (0, 0, 0) for other in range(x.ndim)])
    return (jax.lax.cumsum if adds else jax.lax.cumprod)(x, axis, reverse)
