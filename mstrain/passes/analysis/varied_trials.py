"""Trials that differ in every way in which a dynamic dimension usually matters.

A writer takes whatever is the same in all of them for a constant, so they must leave no room for coincidence.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator

from mstrain.errors import ModelError
from mstrain.graph import Graph, TensorSpec, limits
from mstrain.graph.windows import Ints
from mstrain.passes.analysis.trials import TRIAL_SIZES, trials, with_every_value
from mstrain.passes.specialize import example_shapes

_UNEVEN = ((89, 6), (96, 32), (7, 2), (89, 0))
"""A first size and the step to each next one. Round or equal sizes hide remainders, and which axis is which."""
_UNEVEN_BATCH = 5
_SMALL, _LARGE = (2, 3, 7, 11, 32, 64), (65537, 4099, 1031, 1024, 509, 131)
"""The extremes show where a model clamps a size, as by keeping its last 64 steps."""
_MOST_BYTES = limits.TENSOR_BYTES // 16
"""A trial's largest value must leave room for the larger ones that a writer may put in its place."""


def varied_trials(graph: Graph) -> list[Graph]:
    """The results of `with_every_value` at several sizes, the first two with batches of 2 and 3; one if all are fixed.

    Raises:
        ModelError: If the graph cannot run at both of those batches.
    """

    def at(batch: int, size: int) -> Graph:
        return with_every_value(graph, example_shapes(graph, batch, size))

    batches = {spec.shape[0] for spec in graph.inputs if spec.shape and not isinstance(spec.shape[0], int)}
    if has_fixed_examples(graph) and not batches:
        return [at(1, 1)]
    sizes = TRIAL_SIZES[: 1 if has_fixed_examples(graph) else None]
    usual, first = next(trials(lambda size: (size, at(2, size)), sizes))
    second = next(trials(lambda size: at(3, size), sorted(sizes, key=usual.__eq__)))
    # Each further trial is the first of a group of shapes at which the graph runs.
    groups = []
    if batches:
        affordable = (batch for batch in _LARGE if batch * _peak_bytes(first) <= 2 * _MOST_BYTES)
        groups.append([example_shapes(graph, batch, usual) for batch in affordable])
    if not has_fixed_examples(graph):
        groups += [[example_shapes(graph, 2, size) for size in extreme] for extreme in (_SMALL, _LARGE)]
    if not has_fixed_examples(graph) or len(batches) > 1:
        groups.append(list(_uneven(graph)))
    return [first, second, *(trial for group in groups for trial in _first_that_runs(graph, group))]


def has_fixed_examples(graph: Graph) -> bool:
    """Whether no axis of an input is dynamic, the first aside."""
    return all(isinstance(size, int) for spec in graph.inputs for size in spec.shape[1:])


def _first_that_runs(graph: Graph, choices: Iterable[list[Ints]]) -> list[Graph]:
    for shapes in dict.fromkeys(map(tuple, choices)):
        with contextlib.suppress(ModelError):
            trial = with_every_value(graph, shapes)
            if _peak_bytes(trial) <= _MOST_BYTES:
                return [trial]
    return []


def _peak_bytes(trial: Graph) -> int:
    """The size of the largest value that the inputs lead to."""
    return max(trial.types[name].nbytes for name in trial.descendants(trial.input_names))


def _uneven(graph: Graph) -> Iterator[list[Ints]]:
    """Shapes with a size for each dynamic dimension; then for each axis, as two names may stand for one size."""

    for by_name in (True, False):
        for first, step in _UNEVEN:
            sizes: dict[Hashable, int] = {}
            yield [_uneven_shape(spec, sizes, first, step, by_name=by_name) for spec in graph.inputs]


def _uneven_shape(spec: TensorSpec, sizes: dict[Hashable, int], first: int, step: int, *, by_name: bool) -> Ints:
    """`sizes` holds what each dimension got in earlier inputs, and gains those that are new."""
    shape = []
    for axis, size in enumerate(spec.shape):
        if not isinstance(size, int):
            dimension = (size or (spec.name, axis)) if by_name and (size or axis) else axis
            size = sizes.setdefault(dimension, first + step * len(sizes) if axis else _UNEVEN_BATCH + len(sizes))
        shape.append(size)
    return tuple(shape)
