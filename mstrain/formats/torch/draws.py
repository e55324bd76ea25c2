"""A module's random numbers. Those that it draws in evaluation mode stay; those of training alone become marks."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from mstrain.formats.torch import layers
from mstrain.ops.random import Distribution

CallSite = tuple[str, int]
"""A file, and a line in it."""

_SUMS = ("add", "add_", "__add__", "__radd__", "__iadd__")
_BELOW, _ABOVE = ("lt", "le", "__lt__", "__le__"), ("gt", "ge", "__gt__", "__ge__")
_ZEROS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("rand", "randn"), torch.zeros),
    **dict.fromkeys(("rand_like", "randn_like"), torch.zeros_like),
}
_DRAWING = (*_ZEROS, "normal_", "uniform_", "bernoulli", "bernoulli_")
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parent)


def _call_site() -> CallSite:
    """The innermost line of the module's own code."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class Draws:
    """Stands in for the calls that draw in training alone, with values that are their mean outside it.

    Args:
        always: Where the module draws in evaluation mode too. None while those places are being found.

    Attributes:
        sites: Where it has drawn.
        reuses: How often it used numbers that a mask stands for already, with which they would not agree.
    """

    def __init__(self, always: frozenset[CallSite] | None) -> None:
        self._always, self.sites, self.reuses = always, set[CallSite](), 0
        # For uniform random numbers that may yet become a mask, what has been added to them. None once they have.
        self._offsets = WeakIdKeyDictionary()

    def result(self, name: str, args: Any, kwargs: Any) -> Any:
        """That of a call which draws or makes a mask of what was drawn, as stochastic depth does. None lets it run."""
        values = [*args, *(value for key, value in kwargs.items() if key in ("input", "other", "p"))]
        number = values[1] if len(values) == 2 and isinstance(values[1], int | float) else None
        if name not in _DRAWING:
            return self._use(name, number, tree_leaves((args, kwargs)))
        self.sites.add(site := _call_site())
        if self._always is None or site in self._always:
            return None
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        if name in ("randn", "randn_like"):
            return layers.noise(_ZEROS[name](*args, **options), Distribution.NORMAL)
        if name in ("rand", "rand_like"):
            return self._noted(layers.noise(_ZEROS[name](*args, **options), Distribution.UNIFORM), 0.0)
        if name in ("normal_", "uniform_"):
            return (_fill_normal if name == "normal_" else _fill_uniform)(*args, **options)
        if number is None:
            return None
        mask = layers.random_mask(values[0].shape, number)
        return values[0].copy_(mask) if name == "bernoulli_" else mask

    def _use(self, name: str, number: float | None, operands: list[Any]) -> Any:
        draw = next((x for x in operands if isinstance(x, Tensor) and x in self._offsets), None)
        if draw is None:
            return None
        offset = self._offsets.pop(draw)
        if offset is None:
            self.reuses += 1
            return None
        result = self._masked(draw, offset, name, number)
        if result is not None and result is not draw:
            self._offsets[draw] = None
        return result

    def _masked(self, draw: Tensor, offset: float, name: str, number: float | None) -> Any:
        if name in _SUMS and number is not None:
            return self._noted(draw.add_(number) if name in ("add_", "__iadd__") else draw + number, offset + number)
        if name in ("floor", "floor_") and 0 <= offset <= 1:
            mask = layers.random_mask(draw.shape, offset)
            return draw.copy_(mask) if name == "floor_" else mask
        if name not in (*_BELOW, *_ABOVE) or number is None:
            return None
        below = min(max(number - offset, 0), 1)
        share = below if name in _BELOW else 1 - below
        if draw.ndim:
            return layers.random_mask(draw.shape, share)
        return bool(share) if share in (0, 1) else None

    def _noted(self, stand_in: Tensor, offset: float) -> Tensor:
        self._offsets[stand_in] = offset
        return stand_in


def _fill_normal(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return x.copy_(layers.noise(torch.zeros_like(x), Distribution.NORMAL) * std + mean)


def _fill_uniform(x: Tensor, *bounds: float, **named: float) -> Tensor:
    given = {"from": 0.0, "to": 1.0} | dict(zip(("from", "to"), bounds)) | named
    return x.copy_(
        layers.noise(torch.zeros_like(x), Distribution.UNIFORM) * (given["to"] - given["from"]) + given["from"]
    )
