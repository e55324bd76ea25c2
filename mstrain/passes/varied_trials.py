"""Trials that differ in every way in which a dynamic dimension usually matters.

A writer takes whatever is the same in all of them for a constant, so they must leave no room for coincidence.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator

from mstrain.errors import ModelError
from mstrain.graph import Graph, TensorSpec, limits
from mstrain.graph.windows import Ints
from mstrain.passes.specialize import example_shapes
from mstrain.passes.trials import TRIAL_SIZES, trials, with_every_value

_UNEVEN = ((89, 6), (96, 32), (7, 2), (89, 0))
"""A first size and the step to each next one. Round or equal sizes hide remainders, and which axis is which."""
_UNEVEN_BATCH = 5
_SMALL, _LARGE = (2, 3, 7, 11, 32, 64), (65537, 4099, 1031, 1024, 509)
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

    if has_fixed_examples(graph):
        batches = {spec.shape[0] for spec in graph.inputs if spec.shape and not isinstance(spec.shape[0], int)}
        found = [at(2, 1), at(3, 1)] if batches else [at(1, 1)]
        return [*found, *_first_that_runs(graph, _uneven(graph) if len(batches) > 1 else ())]
    taken, first = next(trials(lambda size: (size, at(2, size))))
    found = [first, next(trials(lambda size: at(3, size), sorted(TRIAL_SIZES, key=taken.__eq__)))]
    extremes = ([example_shapes(graph, 2, size) for size in sizes] for sizes in (_SMALL, _LARGE))
    return found + [trial for choices in (_uneven(graph), *extremes) for trial in _first_that_runs(graph, choices)]


def has_fixed_examples(graph: Graph) -> bool:
    """Whether no axis of an input is dynamic, the first aside."""
    return all(isinstance(size, int) for spec in graph.inputs for size in spec.shape[1:])


def _first_that_runs(graph: Graph, choices: Iterable[list[Ints]]) -> list[Graph]:
    for shapes in dict.fromkeys(map(tuple, choices)):
        with contextlib.suppress(ModelError):
            trial = with_every_value(graph, shapes)
            if all(trial.types[name].nbytes <= _MOST_BYTES for name in (*trial.input_names, *trial.producers)):
                return [trial]
    return []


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
