"""Ops that move blocks of cells between the space axes and the channels or the batch."""

from typing import Any

from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.formats.ms.reader.expansions.registry import reads
from mstrain.graph import Node, Ref

_CHANNELS = slice(3, 4)


def _reshape(builder: TypedBuilder, x: str, *sizes: str | int, **options: Any) -> str:
    parts = (size if isinstance(size, str) else [size] for size in sizes)
    return builder.add("Reshape", x, shape=Ref(builder.add("Concat", *parts, axis=0)), **options)


@reads("DepthToSpace")
def _depth_to_space(builder: TypedBuilder, lite: Node) -> None:
    x, block = lite.inputs[0], lite.attrs["block_size"]
    channels, by_channel = builder.sizes(x, _CHANNELS)[0] // block**2, lite.attrs["mode"] == "CRD"
    parts = (channels, block, block) if by_channel else (block, block, channels)
    cells = builder.add("Reshape", x, shape=(0, 0, 0, *parts), copy_zeros=True)
    cells = builder.add("Transpose", cells, perm=(0, 1, 4, 2, 5, 3) if by_channel else (0, 1, 3, 2, 4, 5))
    height, width = (builder.add("Mul", builder.length(x, axis), block) for axis in (1, 2))
    _reshape(builder, cells, -1, height, width, channels, output=lite.outputs[0])


@reads("SpaceToDepth", "SpaceToBatch", "SpaceToBatchND")
def _from_space(builder: TypedBuilder, lite: Node) -> None:
    x = lite.inputs[0]
    (down, across), pads = _blocks(builder, lite, "paddings")
    x = builder.add("Pad", x, pads=pads, axes=(1, 2)) if any(pads) else x
    height, width = builder.add("Div", builder.length(x, 1), down), builder.add("Div", builder.length(x, 2), across)
    channels = builder.sizes(x, _CHANNELS)[0]
    cells = _reshape(builder, x, -1, height, down, width, across, channels)
    to_depth = lite.op == "SpaceToDepth"
    cells = builder.add("Transpose", cells, perm=(0, 1, 3, 2, 4, 5) if to_depth else (2, 4, 0, 1, 3, 5))
    _reshape(builder, cells, -1, height, width, channels * (down * across if to_depth else 1), output=lite.outputs[0])


@reads("BatchToSpace", "BatchToSpaceND")
def _batch_to_space(builder: TypedBuilder, lite: Node) -> None:
    x, ((down, across), crops) = lite.inputs[0], _blocks(builder, lite, "crops")
    height, width, channels = (builder.length(x, axis) for axis in (1, 2, 3))
    cells = _reshape(builder, x, down, across, -1, height, width, channels)
    cells = builder.add("Transpose", cells, perm=(2, 3, 0, 4, 1, 5))
    whole = _reshape(builder, cells, -1, builder.add("Mul", height, down), builder.add("Mul", width, across), channels)
    builder.result("Pad", whole, pads=tuple(-crop for crop in crops), axes=(1, 2))


def _blocks(builder: TypedBuilder, lite: Node, field: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The block's two sizes, and the cells before and then after each space axis."""
    block = lite.input(1) and builder.numbers(lite.input(1))
    block = block or lite.attrs.get("block_shape") or lite.attrs["block_size"]
    rows = (lite.attrs.get(field) or {}).get("data", ())
    edges = builder.numbers(lite.inputs[2]) if lite.input(2) else [cells for row in rows for cells in row["data"]]
    top, bottom, left, right = edges or (0, 0, 0, 0)
    return (block, block) if isinstance(block, int) else block, (top, left, bottom, right)
