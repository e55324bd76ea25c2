"""Attention, and rotary position embeddings. Both take [examples, tokens, heads, features]."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from mstrain.graph.symbolic import Constraints, SymbolicType
from mstrain.ops.axes import ALL_MIXED, AxisKind, MappedAxis, NodeShapes, aligned
from mstrain.ops.registry import Array, op, shape_rule


def _attention_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    yield MappedAxis([0 if shape else None for shape in node.inputs], [0])
    yield from (MappedAxis([axis], [axis], AxisKind.MIXED) for axis in (1, 2, 3))


@op("Attention", value_inputs=(0, 1, 2), axes=ALL_MIXED.replace(follow=_attention_axes))
def attention(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None = None,
    start: Array | None = None,
    *,
    scale: float,
    causal: bool = False,
    window: int = 0,
) -> Array:
    """`softmax(scale * query @ key) @ value` over the keys that each query sees. One that sees none gives zeros.

    Args:
        key: It and `value` may have fewer heads than `query`. Each then serves a run of neighbouring heads.
        segments: [examples, keys] integers. No query sees a key with 0, which is padding. A query whose own number is
            not 0 sees only the keys with that number, so examples that are packed into one row stay apart.
        start: The position of the first query among the keys, as a scalar. By default 0.
        causal: No query sees a later key.
        window: Unless it is 0, a query sees only the keys that are fewer than so many positions before it.
    """
    examples, length, heads, _ = query.shape
    keys = jnp.arange(key.shape[1])
    queries = jnp.arange(length) if start is None else jnp.arange(length) + start
    distance = (queries[:, None] - keys[None, :])[None]
    sees = jnp.ones(distance.shape, bool)
    if causal:
        sees &= distance >= 0
    if window:
        sees &= distance < window
    if segments is not None:
        own, others = segments[:, queries, None], segments[:, None, :]
        sees &= (others != 0) & ((own == others) | (own == 0))
    sees = sees[:, None, None]
    grouped = query.reshape(examples, length, key.shape[2], heads // key.shape[2], -1)
    scores = scale * jnp.einsum("bqgrd,bkgd->bgrqk", grouped, key, precision="highest")
    shares = jnp.where(sees, jax.nn.softmax(jnp.where(sees, scores, jnp.finfo(scores.dtype).min)), 0)
    return jnp.einsum("bgrqk,bkgd->bqgrd", shares, value, precision="highest").reshape(examples, length, heads, -1)


@shape_rule("Attention")
def _attention_type(
    constraints: Constraints,
    query: SymbolicType,
    key: SymbolicType,
    value: SymbolicType,
    segments: SymbolicType | None = None,
    start: SymbolicType | None = None,
    **attrs: object,
) -> SymbolicType:
    if segments is not None:
        for ours, theirs in zip(key.shape, segments.shape):
            constraints.require_equal(ours, theirs, "sizes of the keys and of their mask")
    return query.with_shape((*query.shape[:3], value.shape[3]))


def _rotary_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    for axis in range(node.rank - 1):
        yield MappedAxis(aligned(node.inputs, node.rank - axis), [axis], broadcasts=True)
    yield MappedAxis([node.rank - 1], [node.rank - 1], AxisKind.MIXED)


@op("Rotary", axes=ALL_MIXED.replace(follow=_rotary_axes))
def rotary(x: Array, cos: Array, sin: Array) -> Array:
    """Rotate each pair of features `i` and `i + half`. `cos` and `sin` broadcast to one half of `x`."""
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@shape_rule("Rotary")
def _rotary_type(_: Constraints, x: SymbolicType, *angles: SymbolicType) -> SymbolicType:
    return x.with_shape(x.shape)


@op("CachedAttention", value_inputs=(0, 1, 2, 3))
def cached_attention(
    query: Array, key: Array, value: Array, cache: Array, start: Array, *, scale: float, window: int = 0
) -> tuple[Array, Array]:
    """Causal attention for the next tokens of one example, and the cache with their keys and values.

    Args:
        cache: [2, heads of keys, positions, features]: the keys, then the values.
        start: The position of the first of these tokens, as a scalar. All of them must fit in the cache.
    """
    cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.concatenate([key, value]).swapaxes(1, 2), start, axis=2)
    keys, values = jnp.split(cache.swapaxes(1, 2), 2)
    return attention(query, keys, values, None, start, scale=scale, causal=True, window=window), cache
