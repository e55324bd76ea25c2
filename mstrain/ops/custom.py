"""Functions that bring their own derivative."""

from typing import Any

import jax
import jax.numpy as jnp

from mstrain.graph import Graph
from mstrain.graph.windows import Ints
from mstrain.ops.evaluate import evaluate
from mstrain.ops.registry import Array, op


@op("CustomDerivative", host=True)
def custom_derivative(*operands: Array, forward: Graph, backward: Graph, wrt: Ints) -> tuple[Array, ...]:
    """The outputs of `forward`, whose own nodes are never differentiated.

    `backward` takes the gradient of each float output, then the operands, and gives the gradients of those at `wrt`.
    """

    @jax.custom_vjp
    def function(*values: Array) -> tuple[Array, ...]:
        return tuple(map(jnp.asarray, evaluate(forward, values)))

    def pull_back(values: tuple[Array, ...], incoming: tuple[Array, ...]) -> tuple[Any, ...]:
        floats = [dy for dy in incoming if jnp.issubdtype(dy.dtype, jnp.floating)]
        gradients = dict(zip(wrt, map(jnp.asarray, evaluate(backward, (*floats, *values))), strict=True))
        return tuple(gradients.get(position) for position in range(len(values)))

    function.defvjp(lambda *values: (function(*values), values), pull_back)
    return function(*map(jnp.asarray, operands))
