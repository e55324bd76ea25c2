"""Keeping PyTorch's symbolic sizes short, since the time of a trace grows exponentially with their length."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from mstrain.errors import ModelError

_MOST_TERMS = 200
_LONGEST_PERIOD = 64
_SAMPLES = [sympy.Integer(size) for size in np.unique(np.geomspace(1, 2**20, 96).astype(int)).tolist()]


def require_simple_shape(x: Tensor) -> None:
    for size in x.shape:
        if isinstance(size, torch.SymInt):
            terms = sympy.preorder_traversal(size.node.expr)
            if next(itertools.islice(terms, _MOST_TERMS, None), None) is not None:
                raise ModelError("a size follows from the inputs' by too long a formula")


def pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: float | None = None) -> Tensor:
    """`F.pad` whose symbolic result size uses the input size once. "Same" padding would use it three times a layer."""
    counts = list(pad)
    for side in range(0, len(counts), 2):
        size, before, after = input.shape[-1 - side // 2], counts[side], counts[side + 1]
        if isinstance(size, torch.SymInt) and isinstance(before + after, torch.SymInt):
            padded = _as_rounding(size, size + before + after)
            counts[side + 1] = after if padded is None else padded - size - before
    return F.pad(input, counts, mode, value)


def _as_rounding(size: torch.SymInt, padded: Any) -> Any:
    """`padded` in the form `period * ((size + shift) // period) + rest`, if it has that."""
    formulas = size.node.expr, padded.node.expr
    symbols = formulas[0].free_symbols | formulas[1].free_symbols
    if len(symbols) != 1:
        return None
    old, new = (np.array([int(x.xreplace(dict.fromkeys(symbols, n))) for n in _SAMPLES]) for x in formulas)
    old, new = old[old > 0], new[old > 0]
    for period in range(1, _LONGEST_PERIOD + 1):
        for shift in range(period):
            rests = new - period * ((old + shift) // period)
            if len(rests) and not np.ptp(rests):
                return period * ((size + shift) // period) + int(rests[0])
    return None
