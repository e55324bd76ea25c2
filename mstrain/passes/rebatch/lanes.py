"""The axes along which each op treats its operands slice by slice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mstrain.graph import Node
from mstrain.graph.symbolic import Dims, SymbolicType
from mstrain.graph.windows import Ints
from mstrain.ops import OPS, attributes
from mstrain.ops.images.resize import Aspect, Coordinates
from mstrain.ops.linear import einsum_labels
from mstrain.ops.shapes import as_ints, sliced_axes, transpose_perm

Axes = Sequence[int | None]


class Lane(NamedTuple):
    """Slice `i` of each output, on its axis here, follows from slice `i` of each input alone.

    Attributes:
        inputs: None for an input that every slice reads whole, as for all those past the end.
        broadcasts: An input may have one slice for all.
    """

    inputs: Axes
    outputs: Axes
    broadcasts: bool = False


class Use(NamedTuple):
    """A node's attributes, and the shapes of its inputs and outputs."""

    attrs: Mapping[str, Any]
    inputs: list[Dims]
    outputs: list[Dims]

    @property
    def rank(self) -> int:
        return len(self.inputs[0])

    def axes(self, axes: int | Ints) -> Ints:
        return tuple(axis % self.rank for axis in as_ints(axes)) if self.rank else ()

    def others(self, axes: int | Ints) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in self.axes(axes)]


Rule = Callable[[Use], Iterator[Lane]]
_RULES: dict[str, Rule] = {}
_IMAGE_OPS_ACROSS_EXAMPLES = ("BatchNormTraining", "BatchNormGrad", "MaxPoolIndices", "RoiAlign")


def lanes(node: Node, types: Mapping[str, SymbolicType]) -> list[Lane]:
    """The lanes of a node whose attributes hold sizes in place of `Ref`s. An op that no rule describes has none."""
    definition = OPS[node.op]
    inputs, outputs = ([types[name].shape if name else () for name in side] for side in (node.inputs, node.outputs))
    if node.op in _RULES:
        return list(_RULES[node.op](Use(attributes(node), inputs, outputs)))
    if definition.elementwise:
        return list(_elementwise(Use(node.attrs, inputs, outputs)))
    examples = definition.images and definition.image_outputs == tuple(range(len(outputs)))
    if examples and node.op not in _IMAGE_OPS_ACROSS_EXAMPLES and len(inputs[0]) > 1:
        read = [0 if position in definition.images else None for position in range(len(inputs))]
        return [Lane(read, [0] * len(outputs))] if inputs[0][0] == outputs[0][0] else []
    return []


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _aligned(shapes: Sequence[Dims], from_end: int) -> list[int | None]:
    return [len(shape) - from_end if len(shape) >= from_end else None for shape in shapes]


def _broadcast_lanes(use: Use, axes: Sequence[int]) -> Iterator[Lane]:
    rank = len(use.outputs[0])
    return (Lane(_aligned(use.inputs, rank - axis), [axis] * len(use.outputs), True) for axis in axes)


def _same_axis(use: Use, axes: Sequence[int], inputs: int = 1) -> Iterator[Lane]:
    return (Lane([axis] * inputs, [axis] * len(use.outputs)) for axis in axes)


def _elementwise(use: Use) -> Iterator[Lane]:
    return _broadcast_lanes(use, range(len(use.outputs[0])))


@_rule("CastLike")
def _first_input(use: Use) -> Iterator[Lane]:
    return _same_axis(use, range(use.rank))


@_rule("Softmax", "LogSoftmax", "Split", "Accumulate", "TopK")
def _along_axis(use: Use) -> Iterator[Lane]:
    return _same_axis(use, use.others(use.attrs["axis"]))


@_rule("Concat", "GatherElements", "ScatterElements")
def _all_along_axis(use: Use) -> Iterator[Lane]:
    axes = [axis for axis in use.others(use.attrs["axis"]) if len({shape[axis] for shape in use.inputs}) == 1]
    return _same_axis(use, axes, len(use.inputs))


@_rule("LayerNorm")
def _over_last_axes(use: Use) -> Iterator[Lane]:
    return _broadcast_lanes(
        use._replace(outputs=[use.inputs[0]] * len(use.outputs)), range(use.attrs["axis"] % use.rank)
    )


@_rule("Reduce", "Norm", "LogSumExp", "ArgMax", "ArgMin")
def _reduction(use: Use) -> Iterator[Lane]:
    kept = use.others(as_ints(use.attrs.get("axis", use.attrs.get("axes"))) or tuple(range(use.rank)))
    return (Lane([axis], [axis if use.attrs["keepdims"] else index]) for index, axis in enumerate(kept))


@_rule("Transpose")
def _transpose(use: Use) -> Iterator[Lane]:
    return (Lane([axis], [index]) for index, axis in enumerate(transpose_perm(use.attrs, use.rank)))


@_rule("Slice")
def _slice(use: Use) -> Iterator[Lane]:
    steps = dict(zip(sliced_axes(use.attrs, use.rank), as_ints(use.attrs["steps"])))
    whole = [axis for axis in range(use.rank) if use.inputs[0][axis] == use.outputs[0][axis]]
    return _same_axis(use, [axis for axis in whole if steps.get(axis, 1) == 1])


@_rule("Pad")
def _pad(use: Use) -> Iterator[Lane]:
    axes = use.axes(use.attrs["axes"]) or tuple(range(use.rank))
    return _same_axis(use, use.others(tuple(axis for axis, count in zip(axes * 2, use.attrs["pads"]) if count != 0)))


@_rule("Expand", "Tile")
def _expand(use: Use) -> Iterator[Lane]:
    new = len(use.outputs[0]) - use.rank
    return (Lane([axis], [axis + new]) for axis, size in enumerate(use.inputs[0]) if size == use.outputs[0][axis + new])


@_rule("Det")
def _matrices(use: Use) -> Iterator[Lane]:
    return _same_axis(use, range(use.rank - 2))


@_rule("MatMul")
def _matmul(use: Use) -> Iterator[Lane]:
    (a, b, *bias), rank = use.inputs, len(use.outputs[0])
    rows, columns = len(a) > 1, len(b) > 1
    stacked = rank - rows - columns
    for axis in range(stacked):
        yield Lane([*_aligned([a[:-2], b[:-2]], stacked - axis), *_aligned(bias, rank - axis)], [axis], True)
    if rows:
        yield Lane([len(a) - 2 + use.attrs["transpose_a"], None, *_aligned(bias, rank - stacked)], [stacked], True)
    if columns:
        yield Lane([None, len(b) - 1 - use.attrs["transpose_b"], *_aligned(bias, 1)], [rank - 1], True)


@_rule("Gather")
def _gather(use: Use) -> Iterator[Lane]:
    (picked,), depth = use.axes(use.attrs["axis"]), len(use.inputs[1])
    yield from (Lane([None, axis], [picked + axis]) for axis in range(depth))
    yield from (Lane([axis], [axis if axis < picked else axis + depth - 1]) for axis in use.others(picked))


@_rule("GatherND")
def _gather_nd(use: Use) -> Iterator[Lane]:
    shared, (*outer, depth) = use.attrs["batch_dims"], use.inputs[1]
    if not isinstance(depth, int):
        return
    yield from _same_axis(use, range(shared), 2)
    yield from (Lane([None, axis], [axis]) for axis in range(shared, len(outer)))
    yield from (Lane([axis], [axis - shared - depth + len(outer)]) for axis in range(shared + depth, use.rank))


@_rule("OneHot")
def _one_hot(use: Use) -> Iterator[Lane]:
    new = use.attrs["axis"] % (use.rank + 1)
    return (Lane([axis], [axis + (axis >= new)]) for axis in range(use.rank))


@_rule("Resize")
def _resize(use: Use) -> Iterator[Lane]:
    listed = use.axes(use.attrs["axes"]) or tuple(range(use.rank))
    if use.attrs["aspect"] != Aspect.STRETCH or use.attrs["coordinates"] == Coordinates.TF_CROP_AND_RESIZE:
        return _same_axis(use, use.others(listed))
    scales = {} if use.attrs["sizes"] else dict(zip(listed, use.attrs["scales"]))
    same = [axis for axis in range(use.rank) if use.inputs[0][axis] == use.outputs[0][axis]]
    return _same_axis(use, [axis for axis in same if scales.get(axis, 1) == 1])


@_rule("Quantize", "Dequantize", "FakeQuantize")
def _quantization(use: Use) -> Iterator[Lane]:
    if all(size == 1 for size in use.inputs[1]):
        return _same_axis(use, range(use.rank))
    return _same_axis(use, [] if use.attrs["block"] else use.others(use.attrs["axis"]))


@_rule("RNN", "GRU", "LSTM")
def _recurrent(use: Use) -> Iterator[Lane]:
    yield Lane([1, None, None, None, 0, *_aligned(use.inputs[5:7], 2)], [2, 1, 1][: len(use.outputs)])


@_rule("ReverseSequence")
def _reverse_sequence(use: Use) -> Iterator[Lane]:
    (examples,) = use.axes(use.attrs["batch_axis"])
    yield Lane([examples, 0], [examples])


@_rule("GridSample")
def _grid_sample(use: Use) -> Iterator[Lane]:
    return _same_axis(use, [0], 2)


@_rule("STFT", "Col2Im")
def _first_axis(use: Use) -> Iterator[Lane]:
    return _same_axis(use, [0])


@_rule("DFT")
def _fourier(use: Use) -> Iterator[Lane]:
    return _same_axis(use, use.others((use.attrs["axis"], -1)))


@_rule("Einsum")
def _einsum(use: Use) -> Iterator[Lane]:
    terms, result = einsum_labels(use.attrs["equation"], list(map(len, use.inputs)), len(use.outputs[0]))
    for axis, label in enumerate(result):
        if all(term.count(label) < 2 for term in terms):
            yield Lane([term.index(label) if label in term else None for term in terms], [axis], True)
