"""Sizes at which a graph runs, for whatever needs one concrete instance of it: a drawing, a count, a check."""

import itertools
from collections.abc import Iterator, Mapping

from mstrain.errors import ModelError, refuse
from mstrain.graph import Graph
from mstrain.graph.symbolic import Dims, SymbolicSize, value_at
from mstrain.graph.windows import Ints
from mstrain.passes.analysis.sizes.inference import Sizes, infer_sizes
from mstrain.passes.branches import branches_on_inputs, take_branches
from mstrain.passes.specialize import specialize

_USUAL_SIZES = (96, 128, 224, 448, 7, 11, 2, 3, 4096, 8192, 16000, 65536)
"""A model may need multiples of its stride, few tokens or long signals."""
_LARGEST_SEARCHED = 4096
_MOST_ATTEMPTS = 6


def typed_example(graph: Graph, batch: int = 1, *, every_value: bool = False) -> Graph:
    """`graph`, specialised for some shapes that it runs at, with `batch` on each dynamic first axis that allows it.

    With `every_value`, each value keeps its name and type. Its sizes are an example, and prove nothing.

    Raises:
        ModelError: If no such shapes are found.
    """
    sizes = infer_sizes(graph)
    refuse("the model cannot run", sizes.faults)
    if every_value:
        graph = graph.replace(outputs=(*graph.tensors, *graph.producers))
    errors = []
    for example in itertools.islice(_examples(graph, sizes, batch), _MOST_ATTEMPTS):
        try:
            return _specialized(graph, [_at(sizes[name].shape, example) for name in graph.input_names])
        except ModelError as error:
            errors.append(error)
    raise errors[0]


def _specialized(graph: Graph, shapes: list[Ints]) -> Graph:
    try:
        return specialize(graph, shapes)
    except ModelError:
        if not branches_on_inputs(graph):
            raise
    return take_branches(graph, shapes, lambda condition: None)


def _at(shape: Dims, example: Mapping[str, int]) -> Ints:
    return tuple(value_at(dim, example) or 0 for dim in shape)


def _examples(graph: Graph, sizes: Sizes, batch: int = 1) -> Iterator[dict[str, int]]:
    """Sizes for the dynamic dimensions that the analysis does not rule out; if it rules out all, the usual first."""
    shapes = [sizes[name].shape for name in graph.input_names]
    batches = {name for shape in shapes for name in _dimensions(shape[:1])}
    others = [name for name in dict.fromkeys(x for shape in shapes for x in _dimensions(shape)) if name not in batches]
    fixed = dict.fromkeys(batches, batch)
    uniform = [fixed | dict.fromkeys(others, size) for size in _USUAL_SIZES[: None if others else 1]]
    possible = [example for example in uniform if not sizes.constraints.refute(example)]
    # An axis of size 1 broadcasts and fits anywhere, so an example shows more if no dynamic axis has shrunk to that.
    dims = {dim for kind in sizes.values() for dim in kind.dims or () if isinstance(dim, SymbolicSize)}
    yield from sorted(possible, key=lambda example: sum(value_at(dim, example) in (0, 1) for dim in dims))
    if (found := _one_by_one(sizes, fixed, others)) and found not in possible:
        yield found
    elif not possible:
        yield uniform[0]


def _dimensions(shape: Dims) -> list[str]:
    """The names of the inputs' dynamic dimensions that a shape depends on."""
    factors = (factor for dim in shape if isinstance(dim, SymbolicSize) for factor in sorted(dim.factors))
    return [factor for factor in factors if not factor.operands]


def _one_by_one(sizes: Sizes, fixed: dict[str, int], names: list[str]) -> dict[str, int] | None:
    """For a model that takes few sizes, or different ones on different axes."""
    example = dict(fixed)
    if sizes.constraints.refute(example):
        return None
    for name in names:
        candidates = itertools.chain(_USUAL_SIZES, range(_LARGEST_SEARCHED, 0, -1))
        size = next((size for size in candidates if not sizes.constraints.refute(example | {name: size})), None)
        if size is None:
            return None
        example[name] = size
    return example
