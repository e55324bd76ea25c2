"""Attention, spelt out in plainer ops for any count of examples and tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph import Builder, Ref
from mstrain.graph.enums import Reduction
from mstrain.ops.attention import rotary_order

_FLOAT = np.dtype(np.float32)


class AttentionMask(NamedTuple):
    """Which keys each query sees, for all the layers that share it.

    Attributes:
        bias: What to add to the [examples, heads, queries, keys] scores.
        answered: 0 for each query that sees no key and else 1, or "" if all see one.
    """

    bias: str
    answered: str


def add_attention_mask(
    builder: Builder, query: str, key: str, segments: str = "", start: str = "", *, causal: bool, window: int
) -> AttentionMask | None:
    """The mask of an `Attention` with these inputs and attributes. None if every query sees every key."""
    add: Callable[..., str] = partial(builder.add, name="attention mask")

    def holds(test: str, left: str, right: str | int) -> str:
        other = right if isinstance(right, str) else builder.constant(np.int32(right))
        return add("Cast", add(test, left, other), dtype=_FLOAT)

    def positions(x: str) -> str:
        count = add("Gather", add("Shape", x), builder.constant(np.int32(1)))
        return add("Range", start=0, limit=Ref(count), delta=1)

    queries = add("Add", positions(query), start) if start else positions(query)
    conditions = []
    if causal or window:
        distance = add("Sub", add("Unsqueeze", queries, axes=(0, 2)), add("Unsqueeze", positions(key), axes=(0, 1)))
        if causal:
            conditions.append(holds("GreaterEqual", distance, 0))
        if window:
            conditions.append(holds("Less", distance, window))
    if segments:
        own = add("Unsqueeze", add("Gather", segments, queries, axis=1), axes=(2,))
        others = add("Unsqueeze", segments, axes=(1,))
        conditions += [
            holds("NotEqual", others, 0),
            add("Maximum", holds("Equal", own, others), holds("Equal", own, 0)),
        ]
    if not conditions:
        return None
    sees = conditions[0]
    for condition in conditions[1:]:
        sees = add("Mul", sees, condition)
    sees = add("Unsqueeze", sees, axes=(1,))
    hidden = add("Cast", add("Equal", sees, builder.constant(np.float32(0))), dtype=_FLOAT)
    bias = add("Mul", hidden, builder.constant(np.finfo(np.float32).min))
    return AttentionMask(bias, segments and add("Reduce", sees, kind=Reduction.MAX, axes=(3,), keepdims=True))


def add_spelt_attention(
    builder: Builder,
    query: str,
    key: str,
    value: str,
    mask: AttentionMask | None,
    *,
    heads: tuple[int, int],
    scale: float,
    dropout: float = 0,
    name: str = "",
) -> str:
    """Add the nodes of an `Attention`, whose queries and keys have `heads`. `dropout` applies after the softmax."""
    add: Callable[..., str] = partial(builder.add, name=name)
    query, key, value = (add("Transpose", x, perm=(0, 2, 1, 3)) for x in (query, key, value))
    if heads[0] != heads[1]:
        served_by = builder.constant(np.arange(heads[0], dtype=np.int32) // (heads[0] // heads[1]))
        key, value = (add("Gather", x, served_by, axis=1) for x in (key, value))
    scores = add("Mul", add("MatMul", query, key, transpose_b=True), builder.constant(np.float32(scale)))
    shares = add("Softmax", add("Add", scores, mask.bias) if mask else scores, axis=-1)
    mixed = add("MatMul", add("Dropout", shares, rate=dropout) if dropout else shares, value)
    if mask and mask.answered:
        mixed = add("Mul", mixed, mask.answered)
    return add("Transpose", mixed, perm=(0, 2, 1, 3))


def add_rotation(builder: Any, x: str, cos: str, sin: str, *, pairs: int, interleaved: bool, whole: bool) -> str:
    """Rotate the first `pairs` pairs of features of [examples, tokens, heads, features]. Any builder of nodes serves.

    Args:
        interleaved: The features of a pair are neighbours.
        whole: There are no other features.
    """
    order = rotary_order(2 * pairs, pairs, interleaved)
    y = x if whole else builder.add("Slice", x, starts=(0,), ends=(2 * pairs,), axes=(3,))
    y = builder.add("Gather", y, builder.constant(order), axis=3) if interleaved else y
    y = builder.add("Rotary", y, cos, sin)
    y = builder.add("Gather", y, builder.constant(order.argsort()), axis=3) if interleaved else y
    if whole:
        return y
    return builder.add("Concat", y, builder.add("Slice", x, starts=(2 * pairs,), ends=(2**31 - 1,), axes=(3,)), axis=3)
