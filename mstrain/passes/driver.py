"""Running passes in order, and checking the graph that each gives."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from mstrain.graph import Graph
from mstrain.graph.validation import structural_faults

InterfacePart = Literal["inputs", "outputs", "updates", "variables", "types"]
Observer = Callable[[str, Graph], object]


class Pass:
    """A row of a table of passes: the call `function(graph, *arguments, **options)`.

    Args:
        when: Whether the pass runs.
        changes: The parts of the graph's interface that it may change. "types" are those of the other four.
    """

    def __init__(
        self,
        function: Callable[..., Graph],
        *arguments: Any,
        when: bool = True,
        changes: tuple[InterfacePart, ...] = (),
        **options: Any,
    ) -> None:
        self.name = function.__name__.lstrip("_")
        self.run = lambda graph: function(graph, *arguments, **options)
        self.when, self.changes = when, changes


def run_passes(graph: Graph, passes: Iterable[Pass], observe: Observer | None = None) -> Graph:
    """Apply `passes` in order. `observe` gets each one's name and result.

    Raises:
        RuntimeError: Naming a pass that left the graph malformed, left a value of a specialised graph without a type, or
            changed a part of the interface that its row does not list. The checks take linear time.
    """
    for row in passes:
        if not row.when:
            continue
        before, graph = graph, row.run(graph)
        if observe:
            observe(row.name, graph)
        if graph is not before and (fault := next(_faults(before, graph, row.changes), None)):
            raise RuntimeError(f"the pass {row.name} broke the graph, which is a bug in mstrain: {fault}")
    return graph


def _faults(before: Graph, after: Graph, changes: tuple[InterfacePart, ...]) -> Iterator[str]:
    yield from structural_faults(after)
    if before.types or after.types:
        for name in (*after.input_names, *after.tensors, *after.producers):
            if name not in after.types:
                yield f"the value {name!r} has no type"

    # A variable that nothing reads any more may go.
    variables = sorted(before.variables.intersection(after.tensors))
    interface = {
        "inputs": (before.input_names, after.input_names),
        "outputs": (before.outputs, after.outputs),
        "updates": (sorted(before.updates), sorted(after.updates)),
        "variables": (variables, sorted(after.variables)),
    }
    for part, (old, new) in interface.items():
        if part not in changes and old != new:
            yield f"its {part} changed: {sorted({*old} ^ {*new}) or 'their order'}"
    if "types" not in changes:
        for name in (*after.input_names, *after.outputs, *variables):
            if name in before.types and before.types[name] != after.types[name]:
                yield f"the type of {name!r} changed from {before.types[name]} to {after.types[name]}"
