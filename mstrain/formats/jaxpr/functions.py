"""Any jaxpr as a graph that runs here but is never exported: what has no op stays JAX code, in an Apply node."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive

from mstrain.formats.jaxpr.derivatives import as_function
from mstrain.formats.jaxpr.emitter import UNSUPPORTED, TracedValue
from mstrain.formats.jaxpr.translator import Translator, is_key
from mstrain.graph import Graph, TensorSpec, narrow_dtype
from mstrain.ops.formulas import CALLS

# XLA runs these whichever way they are spelt.
_CONTROL = ("cond", "while", "scan")


class NestedMarkerError(Exception):
    """The marker lies inside the primitive that the message names, which cannot be opened."""


def translate(jaxpr: ClosedJaxpr, names: Sequence[str], marker: Primitive) -> Graph:
    """The graph of a jaxpr of static shapes, whose inputs get `names`.

    Args:
        marker: Each of its equations becomes an Apply node that has its parameters and no function, for the caller to
            replace.
    """
    builder = _ExactTranslator(names, marker)
    inputs = [builder.input(name, aval.shape, aval.dtype) for name, aval in zip(names, jaxpr.in_avals, strict=True)]
    return builder.finish([TensorSpec(*x) for x in inputs], builder.call(jaxpr, inputs))


class _ExactTranslator(Translator):
    """Refuses nothing, and keeps random numbers as they are drawn, where a model's would become Dropout."""

    def __init__(self, taken: Sequence[str], marker: Primitive) -> None:
        super().__init__(taken)
        self._marker = marker

    def _stored(self, const: Any, atom: Any) -> TracedValue:
        if _is_plain(atom.aval):
            return super()._stored(const, atom)
        return self.literal(np.asarray(_encoded(const if is_key(const) else jnp.asarray(const, atom.aval.dtype))))

    def _equation(self, jaxpr: Jaxpr, eqn: JaxprEqn, operands: list[TracedValue]) -> Sequence[TracedValue]:
        name, equations = eqn.primitive.name, list(_with_inner(eqn))
        if eqn.primitive is self._marker:
            return self.emit_many("Apply", operands, _kinds(eqn), **eqn.params)
        has_marker = any(inner.primitive is self._marker for inner in equations)
        if has_marker and name not in CALLS:
            raise NestedMarkerError(name)
        is_plain = all(_is_plain(atom.aval) for inner in equations for atom in (*inner.invars, *inner.outvars))
        if has_marker or (is_plain and name not in _CONTROL):
            start = len(self.nodes)
            results = super()._equation(jaxpr, eqn, operands)
            if all(node.op != UNSUPPORTED for node in Graph(tuple(self.nodes[start:]), (), ()).all_nodes()):
                return results
            del self.nodes[start:]
        function = as_function(jaxpr, eqn)

        def run(*arrays: Any) -> tuple[Any, ...]:
            return tuple(map(_encoded, function(*map(_decoded, arrays, eqn.invars))))

        return self.emit_many("Apply", operands, _kinds(eqn), function=run) if eqn.outvars else []


def _with_inner(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    yield eqn
    for value in jax.tree.leaves(list(eqn.params.values())):
        if isinstance(value, ClosedJaxpr | Jaxpr):
            for inner in value.eqns:
                yield from _with_inner(inner)


def _is_plain(aval: Any) -> bool:
    """Whether graphs compute in this type."""
    return not is_key(aval) and aval.dtype.kind in "biuf" and narrow_dtype(aval.dtype) == aval.dtype


def _encoded(x: Any) -> Any:
    """`x` in a type that graphs hold. Keys and complex numbers get a last axis."""
    if is_key(x):
        return jax.random.key_data(x)
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], -1)
    return x.astype(np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else narrow_dtype(x.dtype))


def _decoded(x: Any, atom: Any) -> Any:
    dtype = atom.aval.dtype
    if is_key(atom.aval):
        return jax.random.wrap_key_data(x, impl=_key_impl(atom.aval))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        x = jax.lax.complex(x[..., 0], x[..., 1])
    return x.astype(dtype)


def _key_impl(aval: Any) -> Any:
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), aval)
    return found[0]


def _kinds(eqn: JaxprEqn) -> list[Any]:
    return [var.aval if _is_plain(var.aval) else jax.eval_shape(_encoded, var.aval) for var in eqn.outvars]
