"""Ops that move blocks of cells between the space axes and the channels or the batch."""

from typing import Any

from mstrain.formats.ms.reader.builder import Reading
from mstrain.formats.ms.reader.expansions.registry import finish, reads
from mstrain.graph import Node, Ref

_CHANNELS = slice(3, 4)


def _reshape(r: Reading, x: str, *sizes: str | int, **options: Any) -> str:
    parts = (size if isinstance(size, str) else r.ints([size]) for size in sizes)
    return r.add("Reshape", x, shape=Ref(r.add("Concat", *parts, axis=0)), **options)


def _scaled_length(r: Reading, x: str, axis: int, op: str, factor: int) -> str:
    """The size of an axis, multiplied or divided by `factor`."""
    return r.add(op, r.length(x, axis), r.ints(factor))


@reads("DepthToSpace")
def _depth_to_space(r: Reading, lite: Node) -> None:
    x, block = lite.inputs[0], lite.attrs["block_size"]
    channels, by_channel = r.sizes(x, _CHANNELS)[0] // block**2, lite.attrs["mode"] == "CRD"
    parts = (channels, block, block) if by_channel else (block, block, channels)
    cells = r.add("Reshape", x, shape=(0, 0, 0, *parts), copy_zeros=True)
    cells = r.add("Transpose", cells, perm=(0, 1, 4, 2, 5, 3) if by_channel else (0, 1, 3, 2, 4, 5))
    _reshape(
        r, cells, -1, *(_scaled_length(r, x, axis, "Mul", block) for axis in (1, 2)), channels, output=lite.outputs[0]
    )


@reads("SpaceToDepth", "SpaceToBatch", "SpaceToBatchND")
def _from_space(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    (down, across), pads = _blocks(r, lite, "paddings")
    x = r.add("Pad", x, pads=pads, axes=(1, 2)) if any(pads) else x
    height, width, channels = (
        _scaled_length(r, x, 1, "Div", down),
        _scaled_length(r, x, 2, "Div", across),
        r.sizes(x, _CHANNELS)[0],
    )
    cells = _reshape(r, x, -1, height, down, width, across, channels)
    to_depth = lite.op == "SpaceToDepth"
    cells = r.add("Transpose", cells, perm=(0, 1, 3, 2, 4, 5) if to_depth else (2, 4, 0, 1, 3, 5))
    _reshape(r, cells, -1, height, width, channels * (down * across if to_depth else 1), output=lite.outputs[0])


@reads("BatchToSpace", "BatchToSpaceND")
def _batch_to_space(r: Reading, lite: Node) -> None:
    x, ((down, across), crops) = lite.inputs[0], _blocks(r, lite, "crops")
    cells = _reshape(r, x, down, across, -1, r.length(x, 1), r.length(x, 2), r.length(x, 3))
    cells = r.add("Transpose", cells, perm=(2, 3, 0, 4, 1, 5))
    whole = _reshape(
        r, cells, -1, _scaled_length(r, x, 1, "Mul", down), _scaled_length(r, x, 2, "Mul", across), r.length(x, 3)
    )
    finish(r, lite, "Pad", whole, pads=tuple(-crop for crop in crops), axes=(1, 2))


def _blocks(r: Reading, lite: Node, field: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The block's two sizes, and the cells before and then after each space axis."""
    block = r.numbers(lite.inputs[1]) if lite.input(1) else lite.attrs.get("block_shape") or lite.attrs["block_size"]
    rows = (lite.attrs.get(field) or {}).get("data", ())
    edges = r.numbers(lite.inputs[2]) if lite.input(2) else [cells for row in rows for cells in row["data"]]
    top, bottom, left, right = edges or (0, 0, 0, 0)
    return (block, block) if isinstance(block, int) else block, (top, left, bottom, right)
