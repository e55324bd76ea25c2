"""One vector for each example, from those of its tokens."""

from collections.abc import Callable
from enum import StrEnum
from functools import partial

import numpy as np

from mstrain.formats.language.layers import ATTENTION_MASK, FLOAT, LayerBuilder
from mstrain.graph.enums import Reduction

_LEAST_COUNT, _LEAST_NORM = 1e-9, 1e-12


class TokenPooling(StrEnum):
    """The kinds that sentence-transformers has, under its names and in the order in which it joins them."""

    FIRST = "cls"
    MAX = "max"
    MEAN = "mean"
    SUM_OVER_ROOT = "mean_sqrt_len_tokens"
    WEIGHTED_MEAN = "weightedmean"
    LAST = "lasttoken"


def add_pooling(builder: LayerBuilder, hidden: str, kind: TokenPooling, ids: str = ATTENTION_MASK, pad: int = 0) -> str:
    """Pool over the tokens at which `ids` is not `pad`."""
    add: Callable[..., str] = partial(builder.add, name="pooling")

    def number(value: float) -> str:
        return builder.constant(np.float32(value))

    def over_tokens(x: str, reduction: Reduction = Reduction.SUM, keepdims: bool = False) -> str:
        return add("Reduce", x, kind=reduction, axes=(1,), keepdims=keepdims)

    is_real = add("Cast", add("NotEqual", ids, builder.constant(np.int32(pad))), dtype=FLOAT)
    weights = add("Unsqueeze", is_real, axes=(2,))
    if kind == TokenPooling.MAX:
        lowered = add("Mul", add("Sub", number(1), weights), number(float(np.finfo(FLOAT).min)))
        return over_tokens(add("Add", hidden, lowered), Reduction.MAX)
    if kind in (TokenPooling.FIRST, TokenPooling.LAST, TokenPooling.WEIGHTED_MEAN):
        # Each real token's number among them, from 1.
        weights = add("Mul", add("Accumulate", weights, kind=Reduction.SUM, axis=1), weights)
    if kind in (TokenPooling.FIRST, TokenPooling.LAST):
        wanted = number(1) if kind == TokenPooling.FIRST else over_tokens(weights, Reduction.MAX, keepdims=True)
        weights = add("Cast", add("Equal", weights, wanted), dtype=FLOAT)
    count = add("Maximum", over_tokens(weights), number(_LEAST_COUNT))
    total = over_tokens(add("Mul", hidden, weights))
    return add("Div", total, add("Sqrt", count) if kind == TokenPooling.SUM_OVER_ROOT else count)


def add_unit_length(builder: LayerBuilder, x: str) -> str:
    length = builder.add("Norm", x, name="normalize", axes=(1,), keepdims=True)
    length = builder.add("Maximum", length, builder.constant(np.float32(_LEAST_NORM)), name="normalize")
    return builder.add("Div", x, length, name="normalize")
