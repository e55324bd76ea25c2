"""Random numbers. A graph as read has no key; `passes.draws` gives it one, and turns its nodes into ones that draw."""

import math
from enum import StrEnum, auto

import jax
import jax.numpy as jnp

from mstrain import checks
from mstrain.ops.axes import FIRST_INPUT, mixing
from mstrain.ops.registry import Array, op

HASH_FACTORS = 0x85EBCA6B, 0xC2B2AE35
"""Those of MurmurHash3's finaliser."""
SECOND_SEED = 0x9E3779B9
"""Hashed with an element's bits, it gives the second uniform number that a normal one needs."""


class Distribution(StrEnum):
    NORMAL = auto()
    """With mean 0 and variance 1."""
    UNIFORM = auto()
    """From 0 to below 1."""

    @property
    def mean(self) -> float:
        return 0.5 if self == Distribution.UNIFORM else 0.0


@op("Random", stochastic=True, axes=FIRST_INPUT)
def random(like: Array, *, kind: Distribution) -> Array:
    """Where every run draws new numbers in the shape of `like`. Analyses, which have no key, see their mean."""
    return jnp.full_like(like, checks.member("kind", kind, Distribution).mean)


@op("Noise", stochastic=True, identity=True, axes=FIRST_INPUT)
def noise(x: Array, *, kind: Distribution) -> Array:
    """Where a training step adds random numbers, less their mean. Otherwise the identity."""
    checks.member("kind", kind, Distribution)
    return x


@op("DropoutSeeds")
def stream_seeds(key: Array, *, stream: int) -> Array:
    """Two words from which one node's numbers follow, or the key for a loop's next round."""
    return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), stream))


def _hashed(bits: Array, seed: Array) -> Array:
    bits = bits ^ seed
    bits = (bits ^ (bits >> 16)) * jnp.uint32(HASH_FACTORS[0])
    bits = (bits ^ (bits >> 13)) * jnp.uint32(HASH_FACTORS[1])
    return bits ^ (bits >> 16)


def random_bits(key: Array, stream: int, shape: tuple[int, ...]) -> Array:
    """A word for each element. Different streams are independent."""
    # Threefry takes longer on a CPU than the layers around it, so it only seeds a counter hash.
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for seed in stream_seeds(key, stream=stream):
        bits = _hashed(bits, seed)
    return bits


def _fractions(bits: Array) -> Array:
    return (bits >> 8).astype(jnp.float32) * 2.0**-24


@op("RandomDraw", axes=mixing(lambda node: range(node.rank), reordered=lambda node, order: {}))
def random_draw(like: Array, key: Array, *, kind: Distribution, stream: int) -> Array:
    """Random numbers in the shape and dtype of `like`. Normal ones come from Box and Muller's transform."""
    bits = random_bits(key, stream, like.shape)
    if kind == Distribution.UNIFORM:
        return _fractions(bits).astype(like.dtype)
    angle = (_fractions(_hashed(bits, jnp.uint32(SECOND_SEED))) - 0.5) * math.pi
    return (jnp.sqrt(-2 * jnp.log(1 - _fractions(bits))) * jnp.sin(angle)).astype(like.dtype)
