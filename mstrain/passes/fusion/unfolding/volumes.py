"""Convolutions and pools over three space axes, as ones over two."""

import math
from collections.abc import Sequence

from mstrain.graph import Node
from mstrain.graph.windows import geometry
from mstrain.ops import attributes
from mstrain.passes.rewriter import Rewriter


def _finish(builder: Rewriter, node: Node, result: str) -> None:
    builder.add("Reshape", result, output=node.outputs[0], shape=builder.types[node.outputs[0]].shape)


def _as_images(builder: Rewriter, x: str) -> str:
    """Volumes [N, D, H, W, ...] as images [N * D, H, W, C]."""
    batch, depth, height, width, *channels = builder.types[x].shape
    return builder.reshape(x, (batch * depth, height, width, math.prod(channels)))


def unfold_pool(builder: Rewriter, node: Node) -> None:
    """A pool over each plane, then one along the depth."""
    attrs, (batch, depth, *_) = attributes(node), builder.types[node.inputs[0]].shape

    def along(axes: slice) -> dict:
        return {key: value[axes] if isinstance(value, tuple) else value for key, value in attrs.items()}

    planes = builder.add(node.op, _as_images(builder, node.inputs[0]), **along(slice(1, None)))
    columns = builder.reshape(planes, (batch, depth, builder.types[planes].size // (batch * depth)))
    _finish(builder, node, builder.add(node.op, columns, **along(slice(1))))


def unfold_convolution(builder: Rewriter, node: Node) -> None:
    """The planes under the filter's depth become further channels of each group."""
    (x, w), attrs = node.inputs[:2], attributes(node)
    (_, *sizes, channels), (taps, *window, inputs, outputs) = builder.types[x].shape, builder.types[w].shape
    groups = attrs["groups"]
    path = geometry(sizes, (taps, *window), attrs["strides"], attrs["pads"], attrs["dilations"])
    padded = builder.add("Pad", x, pads=path.pads[0], axes=(1,)) if any(path.pads[0]) else x
    grouped = builder.reshape(
        padded, (*builder.types[padded].shape[:2], sizes[1], sizes[2] * groups, channels // groups)
    )

    def plane(start: int) -> str:
        end = start + (path.out_sizes[0] - 1) * path.strides[0] + 1
        return builder.add("Slice", grouped, starts=(start,), ends=(end,), axes=(1,), steps=path.strides[:1])

    planes: Sequence[str] = [plane(tap * path.dilations[0]) for tap in range(taps)]
    stacked = builder.add("Concat", *planes, axis=-1)
    images = _as_images(
        builder, builder.reshape(stacked, (*builder.types[stacked].shape[:3], sizes[2], taps * channels))
    )
    flat = builder.reshape(builder.add("Transpose", w, perm=(1, 2, 0, 3, 4)), (*window, taps * inputs, outputs))
    rest = {"strides": path.strides[1:], "pads": path.pads[1:], "dilations": path.dilations[1:], "groups": groups}
    _finish(builder, node, builder.add("Conv", images, flat, *node.inputs[2:], **rest))
