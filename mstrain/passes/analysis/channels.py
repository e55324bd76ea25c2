"""Finding the axis on which a value has its channels."""

import contextlib
import functools
import math
from typing import NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node
from mstrain.ops import OPS
from mstrain.ops.registry import image_channel_axis, inputs_read
from mstrain.ops.shapes import transpose_perm
from mstrain.passes.analysis.trials import resolved_in, trials, with_every_value
from mstrain.passes.specialize import example_shapes

TO_NCHW = (0, 3, 1, 2)

_KEEP_AXES = {"Softmax", "LogSoftmax", "Concat", "Split", "Slice", "Pad", "Resize", "LayerNorm"}


class _Trail(NamedTuple):
    """An image with its channels on `axis`, and the Reshapes and Transposes that it has been through since."""

    image: str
    axis: int
    steps: tuple[Node, ...] = ()


def channel_axis(graph: Graph, name: str) -> int | None:
    """The axis of `name` that holds the channels of the image op that it comes from, if there is one. The last is -1.

    They are followed through Reshapes that lead back to an image, as in a GroupNorm or a pixel shuffle.
    """
    typed = functools.cache(lambda: _at_some_size(graph.cut([name])))
    axes: dict[str, int] = {}
    trails: dict[str, _Trail] = {}
    for node in _since_images(graph, name):
        output, known = node.output(0), [axes[value] for value in node.inputs if value in axes]
        trail = next((trails[value] for value in node.inputs if value in trails), None)
        if node.op == "Reshape" and known and not trail:
            trail = _Trail(node.input(0), known[0])
        if trail and node.op in ("Reshape", "Transpose"):
            trail = trail._replace(steps=(*trail.steps, node))
            if (axis := _axis_after(trail, typed())) is None:
                trails[output] = trail
            else:
                axes[output] = axis
        elif trail and not known and (OPS[node.op].elementwise or node.op in ("GroupNorm", "LayerNorm")):
            trails[output] = trail
            axes.update({output: image_channel_axis(node)} if node.op == "GroupNorm" else {})
        elif OPS[node.op].image_outputs:
            axes[output] = image_channel_axis(node)
        elif known and node.op == "Transpose" and (axis := moved_axis(node, known[0])) is not None:
            axes[output] = axis
        elif known and _keeps_axes(node):
            axes.update(dict.fromkeys(node.outputs, known[0]))
    return axes.get(name)


def _keeps_axes(node: Node) -> bool:
    return bool(OPS[node.op].elementwise or node.op in _KEEP_AXES or node.attrs.get("keepdims"))


def _since_images(graph: Graph, name: str) -> list[Node]:
    """The nodes that lead to `name` from the last ops that give axes their meaning, those included."""
    wanted, found = {name}, []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            found.append(node)
            if _keeps_axes(node) or node.op in ("Reshape", "Transpose", "GroupNorm"):
                wanted.update(inputs_read(node))
    return found[::-1]


def _at_some_size(graph: Graph) -> Graph | None:
    with contextlib.suppress(ModelError):
        return next(trials(lambda size: with_every_value(graph, example_shapes(graph, size=size))))
    return None


def _axis_after(trail: _Trail, graph: Graph | None) -> int | None:
    """The channel axis at the end of a trail, if that has the image's rank. Its elements are numbered and sent along."""
    if graph is None:
        return None
    image, end = graph.types[trail.image], graph.types[trail.steps[-1].output(0)]
    if (end.ndim, end.size) != (image.ndim, image.size) or image.ndim < 3:
        return None
    cells = np.arange(image.size).reshape(image.shape)
    for step in trail.steps:
        shape = graph.types[step.output(0)].shape
        if step.op == "Transpose":
            cells = cells.reshape(graph.types[step.input(0)].shape)
            cells = cells.transpose(transpose_perm(resolved_in(graph, step).attrs, len(shape)))
        cells = cells.reshape(shape)
    stride = math.prod(image.shape[trail.axis % image.ndim + 1 :])
    channels = cells // stride % image.shape[trail.axis]
    places = cells - channels * stride
    others = range(1, image.ndim)
    # Channels that move into space leave an axis along which the place is the same; the other way round, there is
    # only one axis along which the channel changes.
    for found in (
        [axis for axis in others if np.diff(channels, axis=axis).any()],
        [axis for axis in others if not np.diff(places, axis=axis).any()],
    ):
        if len(found) == 1:
            return -1 if found[0] == image.ndim - 1 else found[0]
    return None


def moved_axis(transpose: Node, axis: int | None) -> int | None:
    """Where a Transpose that spells out its perm leaves `axis`. The last one is -1."""
    perm = transpose.attrs.get("perm")
    if axis is None or not isinstance(perm, tuple) or not perm:
        return None
    moved = transpose_perm(transpose.attrs, len(perm)).index(axis % len(perm))
    return -1 if moved == len(perm) - 1 else moved


def input_channel_axis(graph: Graph, name: str) -> int | None:
    """The axis of the input `name` that the first layer to read it takes for channels, if anything tells."""
    perm: tuple[int, ...] = ()
    while readers := [node for node in graph.readers(name) if not OPS[node.op].shape_only]:
        node, definition = readers[0], OPS[readers[0].op]
        axes = node.attrs.get("axes")
        if definition.images:
            axis = image_channel_axis(node)
        elif node.op == "Reduce" and isinstance(axes, tuple) and set(axes) in ({1, 2}, {2, 3}, {-2, -1}):
            axis = -1 if 1 in axes else 1
        elif node.op == "Transpose" and not perm and isinstance(node.attrs.get("perm"), tuple):
            perm, name = node.attrs["perm"], node.output(0)
            continue
        elif definition.elementwise or node.op in _KEEP_AXES:
            name = node.output(0)
            continue
        else:
            # Lite's converter puts this transpose behind an input that it has made channels-last.
            return -1 if perm == TO_NCHW else None
        return axis if not perm else -1 if perm[axis] == len(perm) - 1 else perm[axis]
    return None
