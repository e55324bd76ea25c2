"""The end of a training step: the check for non-finite values, and optimizers that work in place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from mstrain.kernels.code import Buffer, Code, Vector
from mstrain.kernels.ir import Flag, Index, Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.target import Target
from mstrain.kernels.tensor_lists import each_vector, task_count, visit_share

Formula = Callable[..., Sequence[Vector]]
"""From vectors of the gradient and of each state tensor to the next state."""


def _sgd(scalars: Mapping[int, Vector], *, nesterov: bool, dampening: float, weight_decay: float) -> Formula:
    rate, momentum, first = scalars[2], scalars.get(4), scalars.get(5)
    c = rate.code

    def formula(g: Vector, w: Vector, velocity: Vector | None = None) -> list[Vector]:
        g = c.fma(w, weight_decay, g) if weight_decay else g
        if velocity is None or momentum is None:
            return [c.fma(-rate, g, w)]
        moved = c.fma(momentum, velocity, g * (1 - dampening) if dampening else g)
        if first is not None:
            moved = g.where(first > 0.0, moved.where(momentum > 0.0, velocity))
        direction = c.fma(momentum, moved, g) if nesterov else moved
        return [c.fma(-rate, direction if first is None else direction.where(momentum > 0.0, g), w), moved]

    return formula


def _adam(scalars: Mapping[int, Vector], *, nesterov: bool, corrected_epsilon: bool) -> Formula:
    rate, beta1, beta2, epsilon = (scalars[position] for position in (2, 5, 6, 7))
    c, step, share1, share2 = rate.code, -rate, 1.0 - beta1, 1.0 - beta2
    if 8 in scalars and 9 in scalars:
        correction = c.math("sqrt", 1.0 - scalars[9])
        step = step * correction / (1.0 - scalars[8])
        epsilon = epsilon * correction if corrected_epsilon else epsilon
    kept = 1.0 - rate * scalars[10] if 10 in scalars else None

    def formula(g: Vector, w: Vector, m: Vector, v: Vector) -> list[Vector]:
        m, v = c.fma(share1, g - m, m), c.fma(share2, c.fma(g, g, -v), v)
        direction = (c.fma(beta1, m, share1 * g) if nesterov else m) / (c.math("sqrt", v) + epsilon)
        return [c.fma(step, direction, w if kept is None else w * kept), m, v]

    return formula


class Rule(NamedTuple):
    """An update, in terms of the inputs of its op. Input 1 is the gradient, and any that is not state is a scalar.

    Attributes:
        prepare: From the scalars by position, and the op's attributes, to the formula.
        state: The inputs that are overwritten element by element.
        cost: Vector operations for each vector, roughly.
        cleared: An input whose first element is read as a scalar, and then lowered to zero.
    """

    prepare: Callable[..., Formula]
    state: tuple[int, ...]
    cost: int
    cleared: int | None = None


RULES = {
    "SGD": Rule(_sgd, (0, 3), 8, cleared=5),
    "Adam": Rule(_adam, (0, 3, 4), 24),
    "Assign": Rule(lambda scalars: lambda new, old: [new], (0,), 2),
}


def _bind(k: Kernel, rule: Rule, inputs: Sequence[jax.Array | None]) -> dict[int, Buffer]:
    """Return the buffer of each input that is present. What is overwritten becomes the kernel's next outputs."""
    buffers = {}
    for position, array in enumerate(inputs):
        if array is not None and position in (*rule.state, rule.cleared):
            buffers[position] = k.output(array.shape, array.dtype, overwrites=k.input(array))
        elif array is not None:
            buffers[position] = k.read(array)
    return buffers


def _prepare(c: Code, rule: Rule, at: Mapping[int, Pointer], attrs: Mapping[str, Any]) -> tuple[Formula, list[Pointer]]:
    scalars = {position: c.broadcast(at[position]) for position in at if position not in (1, *rule.state)}
    return rule.prepare(scalars, **attrs), [at[position] for position in rule.state if position in at]


def _add_clearing_phase(k: Kernel, rule: Rule, accepted: Buffer, records: Sequence[Mapping[int, Buffer]]) -> None:
    markers = [[buffer] for record in records for position, buffer in record.items() if position == rule.cleared]
    if not markers:
        return

    def clear(c: Code, addresses: list[Pointer], start: Int, stop: Int) -> None:
        c.store(addresses[0], c.broadcast(addresses[0]).at_most(0.0), 1)

    @k.phase()
    def _(c: Code, task: Int) -> None:
        with c.when(c.load_int(c[accepted]).differs(0)):
            visit_share(c, 1, markers, [1] * len(markers), clear)


def update(
    target: Target, name: str, accepted: jax.Array, nodes: Sequence[Sequence[Any]], attrs: Mapping[str, Any]
) -> list[jax.Array]:
    """Apply the rule `name` to the inputs of several nodes, unless `accepted` is zero, and return each one's state."""
    k, rule = Kernel(f"update_{name}", target), RULES[name]
    flag, records = k.input(accepted), [_bind(k, rule, inputs) for inputs in nodes]
    sizes = [inputs[0].size for inputs in nodes]
    tasks = task_count(k, sizes, rule.cost)

    def visit(c: Code, addresses: list[Pointer], start: Int, stop: Int) -> None:
        at = dict(zip(records[0], addresses))
        formula, state = _prepare(c, rule, at, attrs)

        def body(element: Index, lanes: Index | None) -> None:
            for address, value in zip(state, formula(*(c.load(a + element, lanes) for a in (at[1], *state)))):
                c.store(address + element, value, lanes)

        each_vector(c, start, stop, body)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.when(c.load_int(c[flag]).differs(0)):
            visit_share(c, tasks, [list(record.values()) for record in records], sizes, visit)

    _add_clearing_phase(k, rule, flag, records)
    return k.run()


def _differ(a: Vector, b: Vector) -> Flag:
    """Tell whether any lane differs."""
    c = a.code
    return Flag(c, "i1", c.assign(f"icmp ne i{c.width} {c.assign(f'bitcast {a.equals(b)} to i{c.width}')}, -1"))


def update_table(
    target: Target, name: str, accepted: jax.Array, places: jax.Array, inputs: Sequence[Any], attrs: Mapping[str, Any]
) -> list[jax.Array]:
    """Like `update` for one table, whose gradient is given as `embedding.sum_rows` gives it.

    Most rows have never had a gradient, so their state stays zero. It is not written back, which saves the traffic.
    """
    k, rule = Kernel(f"update_table_{name}", target), RULES[name]
    flag, place_of, record = k.input(accepted), k.input(places), _bind(k, rule, inputs)
    rows, size = places.size, inputs[0].size
    tasks = k.task_count(rows, size * rule.cost / target.width)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        at, width = {position: c[buffer] for position, buffer in record.items()}, c.parameter(size // rows)
        formula, state = _prepare(c, rule, at, attrs)
        with (
            c.when(c.load_int(c[flag]).differs(0)),
            c.loop(*c.share(task, c.parameter(tasks), c.parameter(rows))) as row,
        ):
            place, starts = c.load_int(c[place_of] + row), [address + row * width for address in state]
            gradient = at[1] + c.maximum(place, 0) * width

            def body(column: Index, lanes: Index | None) -> None:
                old = [c.load(start + column, lanes) for start in starts]
                new = formula(c.load(gradient + column, lanes).where(place >= 0), *old)
                for start, before, after in zip(starts, old, new):
                    with c.when(_differ(before, after)):
                        c.store(start + column, after, lanes)

            each_vector(c, 0, width, body)

    _add_clearing_phase(k, rule, flag, [record])
    return k.run()


def check_finite(target: Target, *values: jax.Array, yes: float, no: float) -> list[jax.Array]:
    """Return the float `yes` if all of `values` are finite, else `no`. A product with zero is NaN unless it is zero."""
    k = Kernel("check_finite", target)
    records, sizes = [[k.input(value)] for value in values], [value.size for value in values]
    tasks = task_count(k, sizes, 2)
    residues, result = k.scratch(tasks, 32), k.output(())

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        own, sums = c[residues] + task * 32, [Variable(c.vector(0.0)) for _ in range(4)]

        def visit(c: Code, addresses: list[Pointer], start: Int, stop: Int) -> None:
            def add(element: Index, lanes: Index | None, total: Variable = sums[0]) -> None:
                total.value = c.fma(c.load(addresses[0] + element, lanes), 0.0, total.value)

            whole = stop - (stop - start) % (len(sums) * c.width)
            with c.loop(start, whole, len(sums) * c.width) as element:
                for index, total in enumerate(sums):
                    add(element + index * c.width, None, total)
            each_vector(c, whole, stop, add)

        visit_share(c, tasks, records, sizes, visit)
        c.store(own, sum((total.value for total in sums[1:]), start=sums[0].value))

    @k.phase()
    def _(c: Code, task: Int) -> None:
        total = Variable(c.vector(0.0))
        with c.loop(c.parameter(tasks)) as part:
            total.value += c.load(c[residues] + part * 32)
        c.store(c[result], c.vector(no).where(c.sum_lanes(total.value).is_nan(), yes), 1)

    return k.run()
