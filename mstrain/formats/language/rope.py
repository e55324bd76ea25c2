"""The angles of rotary position embeddings, with the scalings that stretch them over longer texts."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from mstrain.formats.language.layers import FLOAT, POSITION_IDS, LayerBuilder
from mstrain.graph.enums import Reduction


class RopeScaling(StrEnum):
    NONE = auto()
    LINEAR = auto()
    """Every frequency is divided by the factor."""
    YARN = auto()
    """The slow ones are, and the fast ones are not (Peng et al., 2023)."""
    DYNAMIC = auto()
    """The base grows with a batch that is longer than the original length."""


@dataclass(frozen=True)
class Rope:
    """Pair `i` of `n` turns by `theta ** (-i / n)` from one token to the next, before any scaling.

    Attributes:
        original_length: The context that the model had before it was stretched.
        beta_fast: For YaRN, a pair that turns more often than this in that context is not scaled.
        beta_slow: One that turns less often is scaled in full.
        truncate: The pairs at those two bounds are rounded outwards.
        magnitude: A factor on the cosines and sines.
        divisors: One for each frequency, as Llama 3 and LongRoPE have.
        long_divisors: Those for a batch that is longer than the original length, if they differ.
    """

    theta: float = 10_000.0
    scaling: RopeScaling = RopeScaling.NONE
    factor: float = 1.0
    original_length: int = 0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    magnitude: float = 1.0
    divisors: tuple[float, ...] = ()
    long_divisors: tuple[float, ...] = ()

    def unscaled(self, pairs: int) -> np.ndarray:
        return self.theta ** -(np.arange(pairs) / pairs)

    def frequencies(self, pairs: int) -> np.ndarray:
        """Those for a batch within the original length."""
        found = self.unscaled(pairs) / np.array(self.divisors or 1.0)
        if self.scaling == RopeScaling.LINEAR:
            return found / self.factor
        if self.scaling == RopeScaling.YARN:
            share = self._scaled_share(pairs)
            return found * (1 - share + share / self.factor)
        return found

    def _scaled_share(self, pairs: int) -> np.ndarray:
        def pair_with(turns: float) -> float:
            return pairs * math.log(self.original_length / (2 * math.pi * turns), self.theta)

        first, last = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)


def add_angles(builder: LayerBuilder, rope: Rope, pairs: int) -> tuple[str, str]:
    """The cosines and sines at `POSITION_IDS`, as [tokens, 1, pairs]."""
    positions = builder.add("Cast", POSITION_IDS, name="rope", dtype=FLOAT)
    frequencies = _add_frequencies(builder, rope, pairs, positions)
    angles = builder.add("Mul", builder.add("Unsqueeze", positions, axes=(1, 2)), frequencies, name="rope")
    cos, sin = (builder.scaled(builder.add(op, angles, name="rope"), rope.magnitude) for op in ("Cos", "Sin"))
    return cos, sin


def _add_frequencies(builder: LayerBuilder, rope: Rope, pairs: int, positions: str) -> str:
    def constant(values: float | np.ndarray) -> str:
        return builder.constant(np.asarray(values, FLOAT), "rope")

    usual = constant(rope.frequencies(pairs))
    if rope.scaling != RopeScaling.DYNAMIC and not rope.long_divisors:
        return usual
    last = builder.add("Reduce", positions, kind=Reduction.MAX, keepdims=True)
    excess = builder.add("Maximum", builder.add("Sub", last, constant(rope.original_length - 1)), constant(0))
    if rope.long_divisors:
        is_long = builder.add("Greater", excess, constant(0))
        return builder.add("Where", is_long, constant(rope.unscaled(pairs) / np.array(rope.long_divisors)), usual)
    growth = builder.add("Add", builder.scaled(excess, rope.factor / rope.original_length), constant(1))
    return builder.add("Mul", usual, builder.add("Pow", growth, constant(-np.arange(pairs) / max(pairs - 1, 1))))
