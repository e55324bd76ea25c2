"""The rules of `custom_jvp` and `custom_vjp`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, gensym, jaxpr_as_fun

from mstrain.ops.formulas import JAX_FOLDER


def has_rule_from_jax(eqn: JaxprEqn) -> bool:
    """Whether a custom derivative is JAX's own, and so the true one."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    function = eqn.params["call_jaxpr"].jaxpr
    rule, source = (item.debug_info.func_src_info for item in (eqn.params["jvp_jaxpr_fun"], function))
    if "custom_derivatives.py" not in rule:
        return JAX_FOLDER in rule
    # `defjvps` hides whose rule it is. JAX uses it for these two.
    wraps_another = any(inner.primitive.name == eqn.primitive.name for inner in function.eqns)
    return JAX_FOLDER in source and source.startswith(("relu ", "relu6 ")) and not wraps_another


def as_function(jaxpr: Jaxpr, eqn: JaxprEqn) -> Callable[..., Any]:
    """One equation of `jaxpr`, as a function of its operands."""
    variable = gensym()
    inputs: list[Any] = [variable(atom.aval) for atom in eqn.invars]
    outputs: list[Any] = [variable(var.aval) for var in eqn.outvars]
    alone = Jaxpr(
        [],
        inputs,
        outputs,
        [eqn.replace(invars=inputs, outvars=outputs)],
        eqn.effects,
        jaxpr.debug_info.with_unknown_names(),
    )
    return jaxpr_as_fun(ClosedJaxpr(alone, []))


def backward_of(jaxpr: Jaxpr, eqn: JaxprEqn, wrt: Sequence[int]) -> ClosedJaxpr:
    """The gradients of the operands at `wrt`, from those of the equation's float results and from its operands."""
    function = as_function(jaxpr, eqn)

    def float_results(operands: list[Any], *varied: Any) -> list[Any]:
        changed = dict(zip(wrt, varied))
        results = function(*(changed.get(position, x) for position, x in enumerate(operands)))
        return [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]

    def gradients(incoming: list[Any], operands: list[Any]) -> Any:
        return jax.vjp(functools.partial(float_results, operands), *(operands[i] for i in wrt))[1](incoming)

    results: list[Any] = [var.aval for var in eqn.outvars]
    floats = [aval for aval in results if jnp.issubdtype(aval.dtype, jnp.floating)]
    return jax.make_jaxpr(gradients)(floats, [atom.aval for atom in eqn.invars])
