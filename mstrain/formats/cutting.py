"""Keeping the part of a model that computes some of its tensors, and telling users where to cut one that is refused.

A reader cuts an outline of its file: a `Graph` whose nodes have the file's own ops, and only say what they read and write.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from mstrain import checks
from mstrain.errors import ModelError, refuse
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Graph, Node, Ref, TensorSpec
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.analysis.sizes import infer_sizes, typed_example

_PICKING = ("Gather", "Slice", "Split", "SliceFusion", "StridedSlice")
"""The ops that take a part of a tensor, under their names in ONNX and in Lite."""


def require_computed(place: str, names: Sequence[str], graph: Graph) -> None:
    """Refuse anything but one or more tensors that `graph` computes."""
    if not names:
        raise ValueError(f"{place}: expected at least one name, got none")
    for name in names:
        if name not in graph.producers:
            raise ValueError(
                f"{place}: the model computes no tensor {name!r}.{checks.suggestion(name, graph.producers)}"
            )


def cut(model: ModelFile, outputs: Sequence[str]) -> ModelFile:
    """The part of the model that computes the named tensors, without any stored training step."""
    require_computed("outputs", outputs, model.graph)
    graph = model.graph.cut(outputs)
    declared = {spec.name: spec for spec in model.outputs}
    specs = describe(graph, [name for name in outputs if name not in declared]) | declared
    return dataclasses.replace(model, graph=graph, outputs=tuple(specs[name] for name in outputs), training=None)


def describe(graph: Graph, names: Sequence[str]) -> dict[str, TensorSpec]:
    """The types of some values. A size that is not proven constant is open, under an input's name for it if it has one."""
    if not names:
        return {}
    sizes = infer_sizes(graph)
    refuse("the model cannot run", sizes.faults)
    named = {
        size: label
        for spec in graph.inputs
        for size, label in zip(sizes[spec.name].shape, spec.shape)
        if isinstance(label, str)
    }

    def spec_of(name: str) -> TensorSpec:
        kind = sizes[name]
        if kind.dims is None or kind.known_dtype is None:
            example = typed_example(graph).types[name]
            return TensorSpec(name, (None,) * example.ndim, example.dtype)
        return TensorSpec(name, tuple(x if isinstance(x, int) else named.get(x) for x in kind.dims), kind.dtype)

    return {name: spec_of(name) for name in names}


def shaped_by_data(graph: Graph) -> Iterator[tuple[Node, str]]:
    """The nodes with an attribute that depends on the data, and so cannot be compiled, each with a message."""
    varying = dependents(graph, graph.input_names)
    for node in graph.nodes:
        for key, value in node.attrs.items():
            if isinstance(value, Ref) and value.name in varying:
                need = "depends on the data, but must follow from constants and shapes"
                yield node, f"{node}: its {key} ({value.name!r}) {need}"


def refuse_with_cut(
    headline: str, reasons: Sequence[str], outline: Graph, failed: Collection[str], is_useful: Callable[[str], bool]
) -> None:
    """Refuse a model for any `reasons`, and name the `outputs` that would leave out the `failed` values of its outline.

    Those are the last tensors before the failures that pass `is_useful`: floats that depend on the model's inputs.
    """
    try:
        refuse(headline, reasons)
    except ModelError as error:
        names = _last_before(outline, outline.descendants(failed), is_useful)
        if not names:
            raise
        kept, total = len(outline.cut(names).nodes), len(outline.nodes)
        advice = f"To load the {kept} of its {total} nodes that come before, pass outputs={names} to Model.load."
        raise ModelError(f"{error}\n{advice}") from None


def _last_before(outline: Graph, lost: Collection[str], is_useful: Callable[[str], bool]) -> list[str]:
    if not any(name in lost for name in outline.outputs):
        return []
    whole = [name for name in outline.outputs if name not in lost and name in outline.producers]
    wanted, last = set(outline.outputs).difference(whole), []
    for node in reversed(outline.nodes):
        for name in reversed(node.outputs):
            if name in wanted and name not in lost and is_useful(name):
                last.append(name)
            elif name in wanted:
                wanted.update(node.reads)
    return list(dict.fromkeys([*whole, *_rejoined(outline, last[::-1], is_useful)]))


def _rejoined(outline: Graph, names: Sequence[str], is_useful: Callable[[str], bool]) -> list[str]:
    """`names`, with several slices of one tensor replaced by that tensor, such as a detector's scores for each class."""

    def whole_of(name: str) -> str:
        node = outline.producers.get(name)
        is_piece = node and node.op in _PICKING and node.inputs[0] in outline.producers and is_useful(node.inputs[0])
        return node.inputs[0] if node and is_piece else name

    wholes = [whole_of(name) for name in names]
    counts = Counter(wholes)
    return [whole if counts[whole] > 1 else name for name, whole in zip(names, wholes) if name in outline.producers]
