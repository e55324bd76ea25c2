"""An update that is written in JAX, read into nodes that fuse into update kernels."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from mstrain.formats.jaxpr.emitter import UNSUPPORTED, TracedValue
from mstrain.formats.jaxpr.lowerings import LOWERINGS, Equation
from mstrain.formats.jaxpr.translator import Translator
from mstrain.graph import Graph, Node, TensorSpec, TensorType
from mstrain.graph.enums import Reduction
from mstrain.graph.windows import inverse
from mstrain.kernels.terms import Operand
from mstrain.ops import OPS
from mstrain.ops.formulas import formula_of

_DTYPES = ("float32", "int32", "bool")
_ROOTS = {0.5: "Sqrt", -0.5: "Rsqrt"}
_ON_KERNELS = ("GlobalNorm", "Reduce", "Reshape", "Transpose", "Expand", "Concat")


def read_update(function: Callable[..., Any], kinds: Sequence[TensorType], gradients: Collection[int]) -> Graph | None:
    """The graph of a function of arrays, or None unless kernels can compute all that depends on the gradients.

    What follows from scalar state alone, such as a schedule, may have any op: XLA computes it before the kernels start.

    Args:
        gradients: The positions of the arguments that are gradients. The results count only if those are finite.
    """
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*kind) for kind in kinds))
    if jaxpr.effects:
        return None
    builder = _UpdateTranslator(trains=False)
    inputs = [
        builder.input(builder.fresh("operand"), *kind, data=kind.size > 1 or position in gradients)
        for position, kind in enumerate(kinds)
    ]
    builder.finite = {inputs[position].name for position in gradients}
    outputs = builder.call(jaxpr, inputs)
    graph = builder.graph([TensorSpec(*x) for x in inputs], [y.name for y in outputs]).pruned()
    return graph if all(map(builder.is_served, graph.nodes)) else None


class _UpdateTranslator(Translator):
    """Computes equal values once, selects among a branch's results, and joins sums of squares into one norm.

    The function transposes filters from the store's layout and back. Those Transposes move on until they cancel.
    """

    def __init__(self, *, trains: bool) -> None:
        super().__init__(trains=trains)
        self.finite: set[str] = set()
        self._known: dict[Hashable, TracedValue] = {}

    def is_served(self, node: Node) -> bool:
        if node.op == UNSUPPORTED or node.subgraphs:
            return False
        if node.outputs[0] not in self.on_data or node.op in _ON_KERNELS:
            return True
        operands = [Operand(index) for index in range(len(node.inputs))]
        dtypes = tuple(self.values[name].dtype for name in node.inputs)
        return OPS[node.op].elementwise and formula_of(node, operands, dtypes) is not None

    def _equation(self, jaxpr: Jaxpr, eqn: JaxprEqn, operands: list[TracedValue]) -> Sequence[TracedValue]:
        results = super()._equation(jaxpr, eqn, operands)
        # Graphs would compute 16-bit floats without their rounding, and have zeros for random keys.
        if any(str(getattr(variable.aval, "dtype", "")) not in _DTYPES for variable in eqn.outvars):
            return self._unsupported("its type", operands, results)
        return results

    def _cond(self, eq: Equation, operands: list[TracedValue], first: int = 0) -> list[TracedValue]:
        index, *arguments = operands
        branches = [self.call(branch, arguments) for branch in eq.params["branches"]]
        return [LOWERINGS["select_n"](self, eq, index, *cases) for cases in zip(*branches)]  # type: ignore[misc]

    def literal(self, values: Any, dtype: np.dtype | None = None) -> TracedValue:
        array = np.asarray(values, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._known:
            self._known[key] = super().literal(array)
        return self._known[key]

    def emit(
        self, op: str, inputs: Sequence[Any], shape: Sequence[Any], to: Any = None, /, **attrs: Any
    ) -> TracedValue:
        if op == "Reduce" and not shape:
            x = self._untransposed(inputs[0])
            if attrs["kind"] == Reduction.SUM and (roots := self._roots(x)):
                return self._sum_of_squares(roots)
            if attrs["kind"] in (Reduction.ALL, Reduction.ANY) and self.unexpanded(x).size == 1:
                return self.reshape(self.unexpanded(x), ())
            inputs = [x]
        key = op, tuple(inputs), repr(attrs)
        if key not in self._known:
            self._known[key] = super().emit(op, inputs, shape, to, **attrs)
        return self._known[key]

    def elementwise(self, op: str, *inputs: Any, to: Any = None, **attrs: Any) -> TracedValue:
        if op == "Mul" and inputs[0] == inputs[1]:
            op, inputs = "Square", inputs[:1]
        if op == "Pow" and isinstance(inputs[1], TracedValue) and self.scalar(inputs[1]) in _ROOTS:
            op, inputs = _ROOTS[self.scalar(inputs[1])], inputs[:1]
        is_test = op == "IsFinite" or (op == "NotEqual" and inputs[0] == inputs[1])
        if is_test and self._untransposed(inputs[0]).name in self.finite:
            return self.expand(self.literal(op == "IsFinite"), inputs[0].shape)
        values = [x for x in inputs if isinstance(x, TracedValue)]
        shape = np.broadcast_shapes(*(x.shape for x in values))
        if op == "Add" and len(values) == 2:
            for x, other in (values, values[::-1]):
                if self.scalar(self.unexpanded(other)) == 0:
                    return self.expand(x, shape)
            if not shape and all(roots := [self._roots(x) for x in values]):
                return self._sum_of_squares(roots[0] + roots[1])
        arrays = [x for x in values if self.unexpanded(x).size > 1]
        perms = {node.attrs["perm"] if (node := self.made_by(x, "Transpose")) else None for x in arrays}
        if len(perms) != 1 or not (perm := perms.pop()):
            return super().elementwise(op, *inputs, to=to, **attrs)
        kept = [self._in_layout(x, inverse(perm)) if isinstance(x, TracedValue) else x for x in inputs]
        result = self.transpose(super().elementwise(op, *kept, to=to, **attrs), perm)
        return self.expand(result, shape)

    def _untransposed(self, x: TracedValue) -> TracedValue:
        return (self.operands(x, "Transpose") or [x])[0]

    def _in_layout(self, x: TracedValue, perm: Sequence[int]) -> TracedValue:
        return self.reshape(self.unexpanded(x), ()) if self.unexpanded(x).size == 1 else self.transpose(x, perm)

    def _roots(self, x: TracedValue) -> list[TracedValue]:
        """The arrays whose squares add up to the sum of `x`, if it is a square."""
        roots = self.operands(x, "Square") if x.name in self.on_data and x.dtype == np.float32 else []
        return roots and (self.operands(roots[0], "GlobalNorm") or [self._untransposed(roots[0])])

    def _sum_of_squares(self, roots: Sequence[TracedValue]) -> TracedValue:
        return self.emit("Square", [self.emit("GlobalNorm", roots, ())], ())
