"""Making a graph that was exported at one batch size take any."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Graph, Ref, TensorSpec
from mstrain.passes.analysis.trials import TRIAL_SIZES, trials
from mstrain.passes.rebatch.proof import Place, Proof, Setting
from mstrain.passes.rebatch.scopes import Places, Scope
from mstrain.passes.specialize import example_shapes, specialize

__all__ = ["BATCH", "Rebatched", "rebatch", "rebatched_if_possible", "takes_any_batch"]

BATCH = "batch"
"""The name of the dynamic dimension."""

_MOST_GUESSES = 3


class Rebatched(NamedTuple):
    """A graph for any batch size, and the axis on which each output has the batch: None if it has none."""

    graph: Graph
    output_axes: tuple[int | None, ...]


def rebatch(graph: Graph) -> Rebatched:
    """Give a graph as read the dynamic batch dimension "batch", in place of the size that it has baked in.

        x[1, 8, 16] -> Reshape(shape=(8, 16)) -> MatMul -> Reshape(shape=(1, 8, 4))
        x[batch, 8, 16] -> Reshape(shape=(-1, 16)) -> MatMul -> Reshape(shape=(-1, 8, 4))

    The batch is axis 0 of the first input, and of each other input that has the same size there. It is followed through
    every node to prove that an example's result is what the file gives for it, whatever the other examples are. Values
    keep their names and layouts, and other dynamic dimensions stay dynamic.

    Raises:
        ModelError: Naming the node that mixes examples, tells them apart, or is not known to do neither.
    """
    errors = []
    for batch, batched in _readings(graph):
        try:
            return _rebatch(graph, batch, batched)
        except ModelError as error:
            errors.append(error)
    raise errors[0] if errors else ModelError("the model has no input with a batch axis")


def rebatched_if_possible(graph: Graph) -> Graph:
    """The graph for any batch size, or as it is where `rebatch` refuses."""
    try:
        return rebatch(graph).graph
    except ModelError:
        return graph


def takes_any_batch(graph: Graph) -> bool:
    """Whether the graph as it is declares a dynamic batch, and has no size built in: all its outputs follow the batch."""
    if isinstance(next((spec.shape[0] for spec in graph.inputs if spec.shape), 0), int):
        return False
    try:
        size, two = next(trials(lambda size: (size, specialize(graph, example_shapes(graph, 2, size)))))
        three = specialize(graph, example_shapes(graph, 3, size))
    except ModelError:
        return False
    return all(two.types[name] != three.types[name] and 2 in two.types[name].shape for name in graph.outputs)


def _readings(graph: Graph) -> Iterator[tuple[int, list[bool]]]:
    """What the file's batch size and the inputs that have it may be, likeliest first."""
    first = next((spec.shape[0] for spec in graph.inputs if spec.shape), 0)
    for batch in [first] if isinstance(first, int) else itertools.islice(_baked_sizes(graph), _MOST_GUESSES):
        batched = [bool(spec.shape) and _is_batch(spec.shape[0], first, batch) for spec in graph.inputs]
        if batch > 0:
            yield batch, batched
            # A vector of that length may be a setting for the whole batch.
            fewer = [has_batch and len(spec.shape) > 1 for has_batch, spec in zip(batched, graph.inputs)]
            if any(fewer) and fewer != batched:
                yield batch, fewer


def _is_batch(size: int | str | None, first: int | str | None, batch: int) -> bool:
    return size == first or (not isinstance(first, int) and (not isinstance(size, int) or size == batch))


def _baked_sizes(graph: Graph) -> Iterator[int]:
    """The batch sizes that a file which declares a dynamic one may have been traced at."""
    targets = (node.attrs["shape"] for node in graph.nodes if node.op == "Reshape")
    shapes = (graph.constant(shape.name) if isinstance(shape, Ref) else shape for shape in targets)
    leading = (size for shape in shapes if shape is not None for size in np.ravel(shape)[:1].tolist())
    # A Squeeze without axes leaves no trace of a batch of 1.
    squeezes = any(node.op == "Squeeze" and not node.attrs.get("axes") for node in graph.nodes)
    return iter(dict.fromkeys([1, *[2] * squeezes, *(size for size in leading if size > 0)]))


def _rebatch(graph: Graph, batch: int, batched: list[bool]) -> Rebatched:
    declared = [(batch, *spec.shape[1:]) if has_batch else spec.shape for spec, has_batch in zip(graph.inputs, batched)]
    declares_any = not any(isinstance(spec.shape[0], int) for spec in itertools.compress(graph.inputs, batched))
    setting = Setting(batch, all(isinstance(size, int) for shape in declared for size in shape), declares_any)
    places, results = [Place(0) if has_batch else None for has_batch in batched], []
    for scope in itertools.islice(_scopes(graph, declared, setting), 2):
        proof = scope.prove(places, Proof.is_whole_axis)
        # Axes of size 1 may leave it open where an output has a batch of 1. A file that runs at 2 settles that.
        if batch == 1 and (undecided := [name for name in graph.outputs if len(proof.options.get(name, ())) > 1]):
            with contextlib.suppress(ModelError):
                if declares_any:
                    return _rebatch(graph, 2, batched)
            with contextlib.suppress(ModelError):
                proof = _with_batch_first(scope, places, {x for x in undecided if Place(0) in proof.options[x]})
        axes = tuple(proof.places[name].axis if name in proof.places else None for name in graph.outputs)
        results.append(Rebatched(scope.rewritten(proof), axes))
    # What holds at one size of a dynamic dimension may be a coincidence.
    if _outline(results[0].graph) != _outline(results[-1].graph):
        raise ModelError("where its values have the batch depends on the size of a dynamic dimension")
    inputs = (_dynamic(spec) if has_batch else spec for spec, has_batch in zip(graph.inputs, batched))
    return results[0]._replace(graph=results[0].graph.replace(inputs=tuple(inputs), types={}))


def _with_batch_first(scope: Scope, inputs: Places, outputs: set[str]) -> Proof:
    def accepts(proof: Proof, name: str, place: Place) -> bool:
        return place == Place(0) if name in outputs else proof.is_whole_axis(name, place)

    return scope.prove(inputs, accepts)


def _scopes(graph: Graph, declared: list[tuple], setting: Setting) -> Iterator[Scope]:
    """The graph at each trial size that it can run at."""

    def scope(size: int) -> Scope:
        return Scope(graph, [[dim if isinstance(dim, int) else size for dim in shape] for shape in declared], setting)

    return trials(scope, TRIAL_SIZES[: 1 if setting.static else None])


def _outline(graph: Graph) -> list[Any]:
    return [
        (node.op, node.inputs, {key: _outline(x) if isinstance(x, Graph) else x for key, x in node.attrs.items()})
        for node in graph.nodes
    ]


def _dynamic(spec: TensorSpec) -> TensorSpec:
    return spec._replace(shape=(BATCH, *spec.shape[1:]))
