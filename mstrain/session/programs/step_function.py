"""A schedule as a JAX function."""

from collections.abc import Callable, Mapping
from typing import Any

from mstrain.graph import Graph
from mstrain.kernels import KernelSet
from mstrain.ops.evaluate import apply, blamed_on, run
from mstrain.session.programs.schedule import JaxSegment, Schedule, workspace_handle

StepFunction = Callable[[Mapping[str, Any]], tuple[dict[str, Any], list[Any]]]


def step_function(graph: Graph, schedule: Schedule, routines: KernelSet) -> StepFunction:
    """Compile the kernels into `routines`, and return a function to jit.

    It takes inputs and variables by name. It gives the graph's results by name, and arrays that the jitted function must
    return too: without them XLA might drop the call that gives the workspace back.
    """
    programs = schedule.programs
    compiled = routines.compile(launch.kernel for program in programs for launch in program.launches)

    def step(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        values = run(graph.replace(nodes=()), given)

        def read(name: str) -> Any:
            array, shape = values[schedule.views.get(name, name)], graph.types[name].shape
            return array if array.shape == shape else array.reshape(shape)

        for part in schedule.parts:
            if isinstance(part, JaxSegment):
                for node in part.nodes:
                    with blamed_on(node):
                        values.update(zip(node.outputs, apply(node, [read(n) if n else None for n in node.inputs])))
            else:
                words = part.encode(schedule.workspace, compiled)
                values.update(zip(part.results, part.call(words, [values[name] for name in part.operands])))
        handles = [values[workspace_handle(len(programs))]] if len(programs) > 1 else []
        return {name: read(name) for name in graph.results}, handles

    return step
