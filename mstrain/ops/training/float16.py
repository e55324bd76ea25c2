"""Products on float16 operands that neither overflow nor vanish."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from mstrain.ops.formulas import interpret
from mstrain.ops.registry import OPS, Array, op

_FLOAT16 = np.finfo(np.float16)
_LARGEST_SHIFT = 126  # of a power of two whose reciprocal is a normal float32 too


@op("Float16Product")
def float16_product(*operands: Array | None, of: str, attrs: tuple[tuple[str, Any], ...]) -> Array:
    """The op `of`, with its convolution or matrix product taken on float16 operands and summed in float32.

    Ops take no such option, and some are transposes of others, so the product is found in the op's trace.
    """
    with jax.disable_jit():
        trace = jax.make_jaxpr(lambda *arrays: OPS[of](*arrays, **dict(attrs))[0])(*operands)

    def apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        primitive = equation.primitive
        if primitive.name in ("dot_general", "conv_general_dilated"):
            return [_product(primitive, inputs[0], inputs[1], equation.params)]
        results = primitive.bind(*inputs, **equation.params)
        return results if primitive.multiple_results else [results]

    return interpret(trace, jax.tree.leaves(operands), apply, np.asarray)[0]


def _product(primitive: Primitive, a: Array, b: Array, params: Mapping[str, Any]) -> Array:
    """Scale each operand into float16's range. If one spans more than that, the product stays in float32."""
    (a_scale, a_fits), (b_scale, b_fits) = _scale(a), _scale(b)

    def in_float16() -> Array:
        scaled = (a * a_scale).astype(jnp.float16), (b * b_scale).astype(jnp.float16)
        options = {**params, "precision": None, "preferred_element_type": np.dtype(np.float32)}
        return primitive.bind(*scaled, **options) * ((1 / a_scale) * (1 / b_scale))

    return jax.lax.cond(a_fits & b_fits, in_float16, lambda: primitive.bind(a, b, **params))


def _scale(x: Array) -> tuple[Array, Array]:
    """The power of two that takes `x` to the top of float16's range, and whether every element then keeps its digits."""
    sizes = jnp.abs(x)
    largest, smallest = sizes.max(initial=0), jnp.where(sizes > 0, sizes, jnp.inf).min(initial=jnp.inf)
    shift = jnp.clip(_FLOAT16.maxexp - 1 - jnp.frexp(largest)[1], -_LARGEST_SHIFT, _LARGEST_SHIFT)
    scale = jnp.ldexp(jnp.float32(1), shift)
    return scale, jnp.isfinite(largest) & (smallest * scale >= float(_FLOAT16.smallest_normal))
