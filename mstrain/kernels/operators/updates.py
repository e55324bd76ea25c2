"""Updating variables in place, by formulas."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mstrain.kernels import terms
from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.ir import Flag, Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.tensor_lists import task_count, visit_share
from mstrain.kernels.target import Target
from mstrain.kernels.terms import Formula, Operand, Term


class UpdateRule(NamedTuple):
    """The next values of some variables, which are the first operands.

    Attributes:
        formulas: One for each variable.
        is_scalar: For each operand, whether its first element stands for all.
    """

    formulas: tuple[Formula, ...]
    is_scalar: tuple[bool, ...]

    @property
    def tensors(self) -> list[int]:
        """The operands that are read element by element."""
        return [index for index, is_scalar in enumerate(self.is_scalar) if not is_scalar]

    def is_invariant(self, formula: Formula) -> bool:
        """Tell whether a formula is the same for all elements."""
        return all(self.is_scalar[part.index] for part in terms.parts(formula) if isinstance(part, Operand))

    def cost(self) -> int:
        """Return the operations for each vector, roughly."""
        joined = Term("Results", self.formulas)
        return terms.cost(terms.rewritten(joined, lambda part: 1.0 if self.is_invariant(part) else part))


class _Evaluator:
    """Writes the code of a rule. What is invariant is computed where the evaluator is made, outside the loop."""

    def __init__(self, c: Code, rule: UpdateRule, addresses: Sequence[Pointer]) -> None:
        def without_invariant_product(part: Formula) -> Formula:
            match part:
                case Term("MulAdd", (a, b, addend)) if rule.is_invariant(a) and rule.is_invariant(b):
                    return terms.term("Add", terms.term("Mul", a, b), addend)
            return part

        self._code = c
        self._formulas = [terms.rewritten(formula, without_invariant_product) for formula in rule.formulas]
        self._invariants: dict[Formula, Any] = {
            Operand(index): c.broadcast(address) for index, address in enumerate(addresses) if rule.is_scalar[index]
        }
        terms.hoist(c, self._formulas, self._invariants)

    def next_values(self, vectors: dict[int, Vector]) -> list[Vector]:
        known = self._invariants | {Operand(index): vector for index, vector in vectors.items()}
        return [terms.vector_of(self._code, formula, known) for formula in self._formulas]


def _declare(k: Kernel, rule: UpdateRule, operands: Sequence[Any]) -> list[list[Buffer]]:
    """Return the buffers of each update's operands. The variables become the kernel's outputs."""
    buffers, read = [], dict[int, Buffer]()
    for position, tensor in enumerate(operands):
        if position % len(rule.is_scalar) < len(rule.formulas):
            buffers.append(k.output(tensor.shape, tensor.dtype, overwrites=k.input(tensor)))
        else:
            # `k.read` could return the input that another update overwrites.
            if id(tensor) not in read:
                read[id(tensor)] = k.input(tensor)
            buffers.append(read[id(tensor)])
    return [buffers[start : start + len(rule.is_scalar)] for start in range(0, len(buffers), len(rule.is_scalar))]


def update(target: Target, rule: UpdateRule, accepted: Any, operands: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
    """Apply a rule to several sets of operands unless `accepted` is zero, and return all the variables.

    All elements are loaded as floats, so a formula that is just an operand copies any 32-bit type.

    Args:
        operands: Those of each update in turn.
        sizes: How many leading elements each update covers.
    """
    k = Kernel("update", target)
    flag, records = k.input(accepted), _declare(k, rule, operands)
    tasks = task_count(k, sizes, rule.cost())

    def visit(c: Code, addresses: list[Pointer], start: Int, stop: Int) -> None:
        evaluator = _Evaluator(c, rule, addresses)

        def body(element: Index, lanes: Index | None) -> None:
            old = {index: c.load(addresses[index] + element, lanes) for index in rule.tensors}
            for address, value in zip(addresses, evaluator.next_values(old)):
                c.store(address + element, value, lanes)

        c.each_vector(start, stop, body)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.when(c.load_int(c[flag]).differs(0)):
            visit_share(c, tasks, records, sizes, visit)

    return k.run()


def _differ(a: Vector, b: Vector) -> Flag:
    """Tell whether any lane differs."""
    c = a.code
    return Flag(c, "i1", c.assign(f"icmp ne i{c.width} {c.assign(f'bitcast {a.equals(b)} to i{c.width}')}, -1"))


def update_table(
    target: Target, rule: UpdateRule, accepted: Any, places: Any, operands: Sequence[Any], sums: int
) -> list[Any]:
    """Like `update` for one table, whose gradient is `operands[sums]` and `places`, as `embedding.sum_rows` gives them.

    Most rows have never had a gradient, so their state stays zero. It is not written back, which saves the traffic.
    """
    k = Kernel("update_table", target)
    flag, place_of, (record,) = k.input(accepted), k.input(places), _declare(k, rule, operands)
    rows, size = places.size, operands[0].size
    tasks = k.task_count(rows, size * rule.cost() / target.width)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        addresses, width = [c[buffer] for buffer in record], c.parameter(size // rows)
        evaluator = _Evaluator(c, rule, addresses)
        with (
            c.when(c.load_int(c[flag]).differs(0)),
            c.loop(*c.share(task, c.parameter(tasks), c.parameter(rows))) as row,
        ):
            place = c.load_int(c[place_of] + row)
            starts = {index: addresses[index] + row * width for index in rule.tensors}
            starts[sums] = addresses[sums] + c.maximum(place, 0) * width

            def body(column: Index, lanes: Index | None) -> None:
                old = {index: c.load(start + column, lanes) for index, start in starts.items()}
                old[sums] = old[sums].where(place >= 0)
                for index, new in enumerate(evaluator.next_values(old)):
                    with c.when(_differ(old[index], new)):
                        c.store(starts[index] + column, new, lanes)

            c.each_vector(0, width, body)

    return k.run()
