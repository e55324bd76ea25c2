"""Ops that reduce over axes."""

import jax.numpy as jnp

from mstrain import checks
from mstrain.graph.enums import Reduction
from mstrain.graph.windows import Ints
from mstrain.ops.registry import Array, namespace, op
from mstrain.ops.shapes import as_ints


@op("Reduce", host=True)
def reduce(x: Array, *, kind: str, axes: Ints = (), keepdims: bool = False) -> Array:
    """Without `axes`, over all of them."""
    function = getattr(namespace(x), checks.member("kind", kind, Reduction))
    result = function(x, axis=as_ints(axes) or None, keepdims=keepdims)
    return result if kind in (Reduction.ALL, Reduction.ANY) else result.astype(x.dtype)


@op("ArgMax")
def arg_max(x: Array, *, axis: int, keepdims: bool = False) -> Array:
    return jnp.argmax(x, axis, keepdims=keepdims)


@op("ArgMin")
def arg_min(x: Array, *, axis: int, keepdims: bool = False) -> Array:
    return jnp.argmin(x, axis, keepdims=keepdims)
