"""Cutting a fused graph into kernel programs and JAX segments, with a place for every value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mstrain.graph import Graph, Node, TensorType
from mstrain.kernels.runtime.program import KernelProgram
from mstrain.kernels.runtime.workspace import Launch, Workspace, plan_workspace
from mstrain.session.programs.launches import LoweredGraph, lower_kernels


@dataclass(frozen=True)
class JaxSegment:
    """Nodes that XLA compiles from their ops' definitions."""

    nodes: Sequence[Node]


@dataclass(frozen=True)
class Schedule:
    """How a graph runs.

    Attributes:
        parts: In the order in which they run. Two programs always have a segment between them.
        types: Of the graph's values, and of those that kernels pass among themselves.
        views: For each value that is only another one in a new shape, the value that holds its memory.
        workspace: The places of the values that only kernels touch. XLA allocates all others.
    """

    parts: Sequence[KernelProgram | JaxSegment]
    types: Mapping[str, TensorType]
    views: Mapping[str, str]
    workspace: Workspace

    @property
    def programs(self) -> list[KernelProgram]:
        return [part for part in self.parts if isinstance(part, KernelProgram)]


def schedule(graph: Graph) -> Schedule:
    """Join the kernels of a specialised graph into as few programs as the nodes between them allow."""
    lowered = lower_kernels(graph)
    segments, groups = _partition(lowered)
    external = _external_values(graph, lowered)
    workspace = plan_workspace([launch for group in groups for launch in group], external)
    programs = [KernelProgram.of(group, workspace, lowered.types) for group in groups]
    parts: list[KernelProgram | JaxSegment] = []
    for number, nodes in enumerate(segments):
        if nodes:
            parts.append(JaxSegment(nodes))
        parts += programs[number : number + 1]
    return Schedule(parts, lowered.types, lowered.views, workspace)


def _partition(lowered: LoweredGraph) -> tuple[list[list[Node]], list[list[Launch]]]:
    """Return the nodes that run before each program and after the last, and each program's launches.

    Launches keep their order. A node runs as early as it can, so only a launch that waits for one starts a new program.
    """
    segments: list[list[Node]] = [[]]
    groups: list[list[Launch]] = []
    first_segment: dict[str, int] = {}  # that can read a computed value
    from_last_segment: set[str] = set()
    for item in lowered.items:
        if isinstance(item, Launch):
            if not groups or not from_last_segment.isdisjoint(item.inputs):
                groups.append([])
                segments.append([])
                from_last_segment.clear()
            groups[-1].append(item)
            number = len(groups)
        else:
            number = max((first_segment.get(lowered.origin(name), 0) for name in item.reads), default=0)
            segments[number].append(item)
            if number == len(groups):
                from_last_segment.update(item.outputs)
        first_segment.update(dict.fromkeys(item.outputs, number))
    return segments, groups


def _external_values(graph: Graph, lowered: LoweredGraph) -> set[str]:
    """Return what XLA must see: the results, what its own nodes read, and its buffers that a kernel overwrites."""
    names = set(graph.results)
    for item in lowered.items:
        if isinstance(item, Launch):
            names.update(new for new, old in item.overwritten.items() if new != old)
        else:
            names.update(item.reads)
    return set(map(lowered.origin, names))
