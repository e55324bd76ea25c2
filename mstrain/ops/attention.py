"""Attention, and rotary position embeddings. Both take [examples, tokens, heads, features]."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.graph.symbolic import Constraints, SymbolicType
from mstrain.ops.axes import ALL_MIXED, AxisKind, AxisMap, MappedAxis, NodeShapes, aligned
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


def _grouped_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    yield MappedAxis([0 if shape else None for shape in node.inputs[:6]], [0, 0, 0])
    yield from (MappedAxis([axis], [axis], AxisKind.MIXED) for axis in (1, 2))


@op("GroupQueryAttention", value_inputs=(0, 1, 2, 3, 4), axes=AxisMap(_grouped_axes))
def group_query_attention(
    query: Array, key: Array | None, value: Array | None, past_key: Array | None, past_value: Array | None, last: Array,
    cos: Array | None = None, sin: Array | None = None, *,
    heads: int, key_heads: int, scale: float = 0.0, window: int = 0, interleaved: bool = False,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """ONNX Runtime's causal attention over [examples, tokens, width], and its keys and values after the past ones.

    Args:
        key: Without it and `value`, `query` holds all three side by side.
        past_key: It, `past_value` and the later results are [examples, key_heads, positions, features].
        last: The position of each example's last token.
        cos: It and `sin` have a row for each position, by which the first features of queries and keys are rotated.
        scale: 0 stands for `features ** -0.5`.
        interleaved: The features of a rotated pair are neighbours.
    """
    examples, length, _ = query.shape
    if key is None or value is None:
        joined = query.reshape(examples, length, heads + 2 * key_heads, -1)
        query, key, value = jnp.split(joined, [heads, heads + key_heads], axis=2)
    query = query.reshape(examples, length, heads, -1)
    key, value = (part.reshape(examples, length, key_heads, -1) for part in (key, value))
    last = last.reshape(examples)
    starts = jnp.maximum(last + 1 - length, 0)
    if cos is not None and sin is not None:
        angles = [table[starts[:, None] + jnp.arange(length)[None], None] for table in (cos, sin)]
        order = rotary_order(query.shape[3], cos.shape[1], interleaved)

        def rotated(x: Array) -> Array:
            turned, kept = jnp.split(x[..., order], [2 * cos.shape[1]], axis=-1)
            return jnp.concatenate([rotary(turned, *angles), kept], axis=-1)[..., order.argsort()]

        query, key = rotated(query), rotated(key)

    def after(past: Array | None, new: Array) -> Array:
        if past is None:
            return new
        room = jnp.concatenate([past.swapaxes(1, 2), jnp.zeros_like(new)], axis=1)
        return jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0))(room, new, starts)

    key, value = after(past_key, key), after(past_value, value)
    counts = (jnp.arange(key.shape[1])[None] <= last[:, None]).astype(jnp.int32)
    attend = functools.partial(attention, scale=scale or query.shape[3] ** -0.5, causal=True, window=window)
    mixed = jax.vmap(attend)(query[:, None], key[:, None], value[:, None], counts[:, None], starts)
    return mixed.reshape(examples, length, -1), key.swapaxes(1, 2), value.swapaxes(1, 2)


def rotary_order(features: int, pairs: int, interleaved: bool) -> np.ndarray:
    """The features in the order of `Rotary`: the first of each pair, the second of each, and those that do not turn."""
    if 2 * pairs > features:
        raise ValueError(f"expected angles for at most {features // 2} pairs of features, got {pairs}")
    turned = np.arange(2 * pairs)
    return np.concatenate([turned.reshape(-1, 2).T.ravel() if interleaved else turned, np.arange(2 * pairs, features)])


@shape_rule("GroupQueryAttention")
def _grouped_types(
    _: Constraints,
    query: SymbolicType,
    key: SymbolicType | None,
    *rest: Any,
    heads: int,
    key_heads: int,
    **attrs: object,
) -> list[SymbolicType]:
    (examples, length, width), past = query.shape, rest[1]
    features = width // (heads if key else heads + 2 * key_heads)
    present = query.with_shape((examples, key_heads, length + past.shape[2] if past else length, features))
    return [query.with_shape((examples, length, heads * features)), present, present]
