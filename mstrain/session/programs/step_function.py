"""A schedule as a JAX function."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mstrain.graph import Graph
from mstrain.kernels import KernelSet
from mstrain.kernels.runtime.program import HANDLE_TYPE, KernelProgram
from mstrain.ops.evaluate import apply, blamed_on, run
from mstrain.session.programs.schedule import JaxSegment, Schedule

StepFunction = Callable[[Mapping[str, Any]], tuple[dict[str, Any], list[Any]]]

_HANDLE = "<workspace>"
# XLA's compile time grows with the cube of the buffers that one call overwrites: 4,800 of them take two minutes.
_OVERWRITTEN_PER_CALL = 128


def step_function(graph: Graph, schedule: Schedule, routines: KernelSet) -> StepFunction:
    """Compile the kernels into `routines`, and return a function to jit.

    It takes inputs and variables by name. It gives the graph's results by name, and arrays that the jitted function must
    return too: without them XLA might drop the call that gives the workspace back.
    """
    compiled = routines.compile(launch.kernel for program in schedule.programs for launch in program.launches)
    parts = _sharing_workspace([piece for part in schedule.parts for piece in _calls(part, schedule)])

    def step(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        values = run(graph.replace(nodes=()), given)

        def read(name: str) -> Any:
            array, shape = values[schedule.views.get(name, name)], graph.types[name].shape
            return array if array.shape == shape else array.reshape(shape)

        for part in parts:
            if isinstance(part, JaxSegment):
                for node in part.nodes:
                    with blamed_on(node):
                        values.update(zip(node.outputs, apply(node, [read(n) if n else None for n in node.inputs])))
            else:
                words = part.encode(schedule.workspace, compiled)
                values.update(zip(part.results, part.call(words, [values[name] for name in part.operands])))
        handles = [values[_HANDLE]] if _HANDLE in values else []
        return {name: read(name) for name in graph.results}, handles

    return step


def _calls(part: KernelProgram | JaxSegment, schedule: Schedule) -> Iterator[KernelProgram | JaxSegment]:
    """Cut a program that overwrites many buffers into several calls of the runtime."""
    if isinstance(part, JaxSegment):
        yield part
        return
    start, overwritten = 0, 0
    for stop, launch in enumerate(part.launches, 1):
        overwritten += len(launch.kernel.overwrites)
        if overwritten >= _OVERWRITTEN_PER_CALL or stop == len(part.launches):
            yield KernelProgram.of(part.launches[start:stop], schedule.workspace, schedule.types)
            start, overwritten = stop, 0


def _sharing_workspace(parts: list[KernelProgram | JaxSegment]) -> list[KernelProgram | JaxSegment]:
    """Hand the workspace's address from each call to the next, which also keeps XLA from changing their order."""
    calls = {position: part for position, part in enumerate(parts) if isinstance(part, KernelProgram)}
    if len(calls) < 2:
        return parts
    chained, first, last = list(parts), min(calls), max(calls)
    for position, call in calls.items():
        chained[position] = replace(
            call,
            operands=call.operands if position == first else [*call.operands, _HANDLE],
            results={**call.results, _HANDLE: HANDLE_TYPE},
            takes_handle=position != first,
            passes_handle=position != last,
        )
    return chained
