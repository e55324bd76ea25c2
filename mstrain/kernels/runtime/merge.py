"""Joining the kernel calls of a function into few calls of the runtime.

XLA allocates its temporaries afresh for every run, which costs a page fault for each 4 KiB, and hands each call to a
thread of its own pool. So neighbouring kernels become one program, and values that only kernels touch live in the
runtime's workspace, which the first program leases and the last gives back.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from mstrain.kernels.runtime.arena import Arena
from mstrain.kernels.runtime.bridge import kernel_call, program_call
from mstrain.kernels.runtime.handler import WORKSPACE
from mstrain.kernels.runtime.program import Address, KernelProgram, Placed, local_bytes

_LEASE = jax.ShapeDtypeStruct((2,), np.uint32)


def merge_calls(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, which takes pytrees of arrays, with its kernel calls joined.

    Hand the result straight to `jax.jit`: the workspace is given back on the way to an output, so none may be dropped.
    """

    @functools.wraps(function)
    def merged(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        values = dict(
            zip([*traced.jaxpr.constvars, *traced.jaxpr.invars], [*traced.consts, *jax.tree.leaves(arguments)])
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), _Schedule(traced.jaxpr).run(values))

    return merged


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _live_equations(jaxpr: Any) -> list[Any]:
    needed, live = set(_variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(_variables(equation.invars))
            live.append(equation)
    return live[::-1]


def _is_view(equation: Any) -> bool:
    """Tell whether an equation only gives its operand's elements another shape."""
    name, operands = equation.primitive.name, _variables(equation.invars)
    if name not in ("reshape", "squeeze", "broadcast_in_dim", "transpose") or len(operands) != 1:
        return False
    order = equation.params.get({"reshape": "dimensions", "transpose": "permutation"}.get(name)) or ()
    long_axes = [axis for axis in order if operands[0].aval.shape[axis] > 1]
    return operands[0].aval.size == equation.outvars[0].aval.size and long_axes == sorted(long_axes)


class _Schedule:
    """A jaxpr as alternating runs of XLA's equations and of kernels. Kernels keep their order.

    A value stands for all its views, and is known by the variable that first held it.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr
        equations = _live_equations(jaxpr)
        self.viewed: dict[Any, Any] = {}
        self.last_call: dict[Any, Any] = {}  # the last kernel equation that touches a value
        for equation in equations:
            if _is_view(equation):
                self.viewed[equation.outvars[0]] = self._value(equation.invars[0])
            elif equation.primitive is kernel_call:
                self.last_call |= dict.fromkeys(map(self._value, [*equation.invars, *equation.outvars]), equation)

        self.plain: dict[int, list[Any]] = defaultdict(list)  # what XLA runs before each program, and after the last
        self.programs: list[list[Any]] = []
        self.made: set[Any] = set()  # by the programs
        self.ready: dict[Any, int] = defaultdict(int)  # the first run of XLA's equations that can see a value
        self.shown = set(map(self._value, jaxpr.outvars))  # to XLA
        for equation in equations:
            if not _is_view(equation):
                self._add(equation)

    def _value(self, atom: Any) -> Any:
        return id(atom) if isinstance(atom, Literal) else self.viewed.get(atom, atom)

    def _can_join(self, equation: Any) -> bool:
        """A kernel that overwrites a value joins a program only if nothing in it could still want the old contents."""
        if equation.primitive is not kernel_call:
            return False
        values = list(map(self._value, equation.invars))
        overwritten = [values[index] for index in equation.params["kernel"].overwrites.values()]
        return all(v not in self.made and self.last_call[v] is equation and values.count(v) == 1 for v in overwritten)

    def _add(self, equation: Any) -> None:
        values = list(map(self._value, equation.invars))
        if not self._can_join(equation):
            run = max((self.ready[value] for value in values), default=0)
            run = max(run, len(self.programs)) if equation.effects else run
            self.plain[run].append(equation)
            self.shown.update(values)
            self.ready.update(dict.fromkeys(equation.outvars, run))
            return
        if not self.programs or any(self.ready[v] == len(self.programs) for v in values if v not in self.made):
            self.programs.append([])
        self.programs[-1].append(equation)
        self.made.update(equation.outvars)
        self.shown.update(equation.outvars[index] for index in equation.params["kernel"].overwrites)
        self.ready.update(dict.fromkeys(equation.outvars, len(self.programs)))

    def _place_in_workspace(self) -> tuple[dict[Any, Address], dict[int, list[Address]], int]:
        """Return the places of the values that XLA never sees, each equation's scratch, and the bytes needed."""
        arena, places, scratch = Arena(), dict[Any, int](), dict[int, list[int]]()
        calls = [equation for program in self.programs for equation in program]
        for equation in calls:
            kernel, values = equation.params["kernel"], list(map(self._value, equation.invars))
            dying = {value for value in values if value in places and self.last_call[value] is equation}
            for index, value in enumerate(equation.outvars):
                if value in self.shown:
                    continue
                donor = values[kernel.reuses[index]] if index in kernel.reuses else None
                if donor in dying:
                    places[value] = places[donor]
                    dying.remove(donor)
                else:
                    places[value] = arena.take(4 * math.prod(kernel.outputs[index].shape))
            scratch[id(equation)] = [arena.take(size) for size in kernel.scratch_sizes]
            unread = [value for value in equation.outvars if value in places and self.last_call[value] is equation]
            for place in (*scratch[id(equation)], *(places[value] for value in (*dying, *unread))):
                arena.free(place)
        offsets, size = arena.lay_out()
        at = [Address(WORKSPACE, offset) for offset in offsets]
        return {v: at[n] for v, n in places.items()}, {e: [at[n] for n in taken] for e, taken in scratch.items()}, size

    def run(self, arrays: dict[Any, Any]) -> list[Any]:
        """Trace the schedule, given the jaxpr's constants and arguments, and return its outputs."""

        def read(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return atom.val
            array = arrays[self._value(atom)]
            return array if np.shape(array) == atom.aval.shape else jax.lax.reshape(array, atom.aval.shape)

        places, scratch, shared_bytes = self._place_in_workspace()
        kernels = [equation.params["kernel"] for program in self.programs for equation in program]
        stride = max(map(local_bytes, kernels), default=0)
        sizes = (shared_bytes, stride, max((kernel.target.threads for kernel in kernels), default=1))
        returned = set(map(self._value, self.jaxpr.outvars))
        lease: list[Any] = []
        for number in range(len(self.programs) + 1):
            self._evaluate(self.plain[number], arrays, read)
            if number == len(self.programs):
                break
            equations = self.programs[number]
            # XLA may drop a call whose results only feed its own equations; that call must not be the one to give back.
            is_final = number == len(self.programs) - 1 and any(not returned.isdisjoint(e.outvars) for e in equations)
            keeps = not is_final and len(self.programs) > 1
            operands, results, program = self._program(equations, places, scratch, sizes, bool(lease), keeps)
            given = [atom.val if isinstance(atom, Literal) else arrays[self._value(atom)] for atom in operands]
            produced = program_call.bind(*given, *lease, program=program)
            arrays.update(zip(results, produced))
            lease = produced[len(results) :]
        outputs = list(map(read, self.jaxpr.outvars))
        if lease:
            index = min(range(len(outputs)), key=lambda i: (not np.size(outputs[i]), np.size(outputs[i])))
            carrier = jax.numpy.asarray(outputs[index])
            release = KernelProgram([], [jax.ShapeDtypeStruct(carrier.shape, carrier.dtype)], {0: 0}, *sizes, (1, -1))
            (outputs[index],) = program_call.bind(carrier, *lease, program=release)
        return outputs

    def _evaluate(self, equations: Sequence[Any], arrays: dict[Any, Any], read: Callable[[Any], Any]) -> None:
        for equation in equations:
            inputs = list(dict.fromkeys(_variables(equation.invars)))
            part = self.jaxpr.replace(
                constvars=[],
                invars=inputs,
                outvars=equation.outvars,
                eqns=[equation],
                effects=equation.effects,
                debug_info=self.jaxpr.debug_info.with_unknown_names(),
            )
            arrays.update(zip(equation.outvars, jax.core.eval_jaxpr(part, [], *map(read, inputs))))

    def _program(
        self,
        equations: Sequence[Any],
        places: dict[Any, Address],
        scratch: dict[int, list[Address]],
        sizes: tuple[int, int, int],
        is_leased: bool,
        keeps: bool,
    ) -> tuple[list[Any], list[Any], KernelProgram]:
        """Return a program with its operands and results. The lease, where there is one, comes last among each."""
        results = [value for equation in equations for value in equation.outvars if value in self.shown]
        inner = {*results, *places}
        operands = {self._value(a): a for e in equations for a in e.invars if self._value(a) not in inner}
        numbers = {value: number for number, value in enumerate(operands)}
        first_result = len(operands) + is_leased
        where = places | {value: Address(number) for value, number in numbers.items()}
        where |= {value: Address(first_result + number) for number, value in enumerate(results)}
        types = {value: value.aval for value in results}
        calls, aliases = [], {}
        for equation in equations:
            kernel, values = equation.params["kernel"], list(map(self._value, equation.invars))
            calls.append(
                Placed(kernel, [where[v] for v in values], [where[v] for v in equation.outvars], scratch[id(equation)])
            )
            for output, operand in kernel.overwrites.items():
                result, old = equation.outvars[output], values[operand]
                aliases[numbers[old]] = where[result].source - first_result
                types[result] = getattr(old, "aval", result.aval)  # not that of a view
        shapes = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in types.values()] + [_LEASE] * keeps
        lease = (len(operands) if is_leased else -1, first_result + len(results) if keeps else -1)
        return list(operands.values()), results, KernelProgram(calls, shapes, aliases, *sizes, lease)
