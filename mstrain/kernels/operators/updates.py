"""Optimizers that work in place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.ir import Flag, Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.tensor_lists import task_count, visit_share
from mstrain.kernels.target import Target

GRADIENT = 1  # its position among the inputs of an optimizer op

Formula = Callable[..., Sequence[Vector]]
"""From vectors of the gradient and of each state tensor to the next state."""


def _sgd(
    rate: Vector,
    momentum: Vector | None = None,
    first: Vector | None = None,
    *,
    nesterov: bool,
    dampening: float,
    weight_decay: float,
) -> Formula:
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


def _adam(
    rate: Vector,
    beta1: Vector,
    beta2: Vector,
    epsilon: Vector,
    power1: Vector | None = None,
    power2: Vector | None = None,
    decay: Vector | None = None,
    *,
    nesterov: bool,
    corrected_epsilon: bool,
) -> Formula:
    c, step, share1, share2 = rate.code, -rate, 1.0 - beta1, 1.0 - beta2
    if power1 is not None and power2 is not None:
        correction = c.math("sqrt", 1.0 - power2)
        step = step * correction / (1.0 - power1)
        epsilon = epsilon * correction if corrected_epsilon else epsilon
    kept = None if decay is None else 1.0 - rate * decay

    def formula(g: Vector, w: Vector, m: Vector, v: Vector) -> list[Vector]:
        m, v = c.fma(share1, g - m, m), c.fma(share2, c.fma(g, g, -v), v)
        direction = (c.fma(beta1, m, share1 * g) if nesterov else m) / (c.math("sqrt", v) + epsilon)
        return [c.fma(step, direction, w if kept is None else w * kept), m, v]

    return formula


class UpdateRule(NamedTuple):
    """An update, in terms of the inputs of its op. Any that is neither state nor the gradient is a scalar.

    Attributes:
        prepare: From the scalars in their order, with None for an absent one, and the op's attributes, to the formula.
        state: The inputs that are overwritten element by element.
        cost: Vector operations for each vector, roughly.
        cleared: An input whose first element is read as a scalar, and then lowered to zero.
    """

    prepare: Callable[..., Formula]
    state: tuple[int, ...]
    cost: int
    cleared: int | None = None


RULES = {
    "SGD": UpdateRule(_sgd, (0, 3), 8, cleared=5),
    "Adam": UpdateRule(_adam, (0, 3, 4), 24),
    "Assign": UpdateRule(lambda: lambda new, old: [new], (0,), 2),
}


def _bind(k: Kernel, rule: UpdateRule, inputs: Sequence[jax.Array | None]) -> dict[int, Buffer]:
    """Return the buffer of each input that is present. What is overwritten becomes the kernel's next outputs."""
    buffers = {}
    for position, array in enumerate(inputs):
        if array is not None and position in (*rule.state, rule.cleared):
            buffers[position] = k.output(array.shape, array.dtype, overwrites=k.input(array))
        elif array is not None:
            buffers[position] = k.read(array)
    return buffers


def _prepare(
    c: Code, rule: UpdateRule, at: Mapping[int, Pointer], attrs: Mapping[str, Any]
) -> tuple[Formula, list[Pointer]]:
    positions = (position for position in range(max(at) + 1) if position not in (GRADIENT, *rule.state))
    scalars = [c.broadcast(at[position]) if position in at else None for position in positions]
    return rule.prepare(*scalars, **attrs), [at[position] for position in rule.state if position in at]


def _add_clearing_phase(k: Kernel, rule: UpdateRule, accepted: Buffer, records: Sequence[Mapping[int, Buffer]]) -> None:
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
            for address, value in zip(state, formula(*(c.load(a + element, lanes) for a in (at[GRADIENT], *state)))):
                c.store(address + element, value, lanes)

        c.each_vector(start, stop, body)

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
            gradient = at[GRADIENT] + c.maximum(place, 0) * width

            def body(column: Index, lanes: Index | None) -> None:
                old = [c.load(start + column, lanes) for start in starts]
                new = formula(c.load(gradient + column, lanes).where(place >= 0), *old)
                for start, before, after in zip(starts, old, new):
                    with c.when(_differ(before, after)):
                        c.store(start + column, after, lanes)

            c.each_vector(0, width, body)

    _add_clearing_phase(k, rule, flag, [record])
    return k.run()
