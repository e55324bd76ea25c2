"""Branches and loops. Each takes its subgraphs as attributes, and all that they read as inputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.graph import Graph
from mstrain.ops.evaluate import evaluate
from mstrain.ops.registry import Array, op


def _arrays(values: Any) -> tuple[Array, ...]:
    return tuple(map(jnp.asarray, values))


@op("If", host=True)
def branch(condition: Array, *operands: Array, then_branch: Graph, else_branch: Graph) -> tuple[Array, ...]:
    """Both branches take all the operands."""
    if isinstance(condition, np.ndarray):
        return evaluate(then_branch if condition.item() else else_branch, operands)
    return jax.lax.cond(
        condition.reshape(()),
        lambda: _arrays(evaluate(then_branch, operands)),
        lambda: _arrays(evaluate(else_branch, operands)),
    )


@op("While", host=True)
def while_loop(*operands: Array, condition: Graph, body: Graph, carried: int) -> tuple[Array, ...]:
    """Both subgraphs take all the operands; the body gives the next values of the first `carried`. It has no gradient."""
    fixed = operands[carried:]
    return jax.lax.while_loop(
        lambda state: jnp.reshape(evaluate(condition, (*state, *fixed))[0], ()).astype(bool),
        lambda state: _arrays(evaluate(body, (*state, *fixed))),
        _arrays(operands[:carried]),
    )


@op("Scan", host=True)
def scan(
    *operands: Array, body: Graph, carried: int, sequences: int = 0, length: int | None = None, reverse: bool = False
) -> tuple[Array, ...]:
    """A loop of fixed length over axis 0 of the `sequences` operands that follow the `carried` ones.

    The body takes the carried values, one slice of each sequence and the other operands. It gives the next carried
    values, then values to stack on a new axis 0.
    """
    fixed = operands[carried + sequences :]

    def one_round(state: tuple[Array, ...], slices: tuple[Array, ...]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        results = _arrays(evaluate(body, (*state, *slices, *fixed)))
        return results[:carried], results[carried:]

    walked = _arrays(operands[carried : carried + sequences])
    state, stacked = jax.lax.scan(one_round, _arrays(operands[:carried]), walked, length, reverse)
    return *state, *stacked
