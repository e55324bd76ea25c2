"""What each op declares of itself, against what its function does on the rows' examples."""

import jax
import numpy as np
import pytest

from mstrain.formats.onnx.hints import Hint, output_hints
from mstrain.graph import Node, TensorType
from mstrain.ops import OPS
from mstrain.ops.axes import AxisKind
from mstrain.ops.registry import mapped_axes, value_inputs
from mstrain.passes.analysis.weight_axes import output_axis
from mstrain.passes.layout.placements import movable_inputs, moved, working_rank
from tests.ops.rows import ROWS, Y, positive, real, row, whole

X = real(2, 3, 4)
# These have axes that keep their size without being independent, or take paths that the rows do not.
MORE = [
    row("Slice", X, starts=(-1,), ends=(-9,), axes=(1,), steps=(-1,)),
    row("Pad", X, pads=(0, 1, 0, 0, -1, 0)),
    row("Resize", X, scales=(1, 1.3, 1), mode="linear"),
    row("Resize", X, sizes=(3,), axes=(1,), coordinates="tf_crop_and_resize", roi=(0.2, 0.9), mode="linear"),
    row("Tile", Y, repeats=(2, 1, 2)),
    row("Expand", Y, shape=(2, 1, 1)),
    row("Squeeze", real(2, 1, 3)),
    row("Transpose", X),
    row("Reduce", X, kind="sum"),
    row("Gather", Y, whole([2, 0], [1, 1])),
    row("Gather", X, np.int32(1), axis=1),
    row("GatherND", X, whole([1], [0], [1])),
    row("MatMul", X, real(4)),
    row("MatMul", real(3), X),
    row("Einsum", real(2, 3, 3), equation="bii->bi"),
    row("BiasAdd", real(4), real(4)),
    row("DropoutTraining", X, np.uint32([1, 2]), rate=0.5, stream=0, outputs=2),
    row("Dequantize", np.arange(12, dtype=np.int8).reshape(3, 4), positive(3, 2), axis=1, block=2),
    row("MaxPoolIndices", real(2, 3, 2), window=(1,)),
]


class Example:
    """A row as a node, with the values that it reads and gives."""

    def __init__(self, row):
        self.row, self.op = row, OPS[row.op]
        names = tuple("" if value is None else f"x{index}" for index, value in enumerate(row.inputs))
        self.node = Node(row.op, names, tuple(f"y{index}" for index in range(row.outputs)), row.attrs)
        self._compiled = jax.jit(lambda inputs: self.op(*inputs, **row.attrs))
        self.outputs = self.run(row.inputs)
        self.values = dict(zip((*names, *self.node.outputs), (*row.inputs, *self.outputs)))
        self.axes = mapped_axes(self.node, lambda name: self.values[name].shape)

    def run(self, inputs):
        results = self.op(*inputs, **self.row.attrs) if self.op.host else self._compiled(tuple(inputs))
        return [np.asarray(result) for result in results[: self.row.outputs]]


@pytest.fixture(
    scope="module", params=[each for each in (*ROWS, *MORE) if each.op != "Apply"], ids=lambda each: each.op
)
def example(request):
    return Example(request.param)


def assert_same(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def taken(arrays, axes, indices):
    """The slices `indices` of each array that has the axis and does not broadcast along it."""
    picked = list(arrays)
    for position, (array, axis) in enumerate(zip(arrays, axes)):
        if array is not None and axis is not None and array.shape[axis] > 1:
            picked[position] = array.take(indices, axis)
    return picked


def test_independent_axes_are_treated_slice_by_slice(example):
    """Copies of one slice in, copies of its result out. Neither other slices nor its index may then have mattered."""
    for mapped in example.axes:
        if mapped.kind != AxisKind.INDEPENDENT:
            continue
        size = example.outputs[0].shape[mapped.outputs[0]]
        sizes = {x.shape[axis] for x, axis in zip(example.row.inputs, mapped.inputs) if axis is not None}
        assert sizes <= ({size, 1} if mapped.broadcasts else {size})
        for index in range(size):
            found = example.run(taken(example.row.inputs, mapped.inputs, [index] * size))
            for result, expected in zip(found, taken(example.outputs, mapped.outputs, [index] * size)):
                assert_same(result, expected)


def test_no_axis_is_mapped_twice_or_out_of_range(example):
    for side, arrays in (("inputs", example.row.inputs), ("outputs", example.outputs)):
        for position, array in enumerate(arrays):
            # An axis of a Gather's result may be independent in the indices, and mixed in the table.
            listed = [
                (axis, mapped.kind if side == "outputs" else None)
                for mapped in example.axes
                for axis in getattr(mapped, side)[position : position + 1]
                if axis is not None
            ]
            assert len(set(listed)) == len(listed) and all(0 <= axis < np.ndim(array) for axis, _ in listed)
    for mapped in example.axes:
        assert (mapped.kind == AxisKind.REDUCED) == (mapped.outputs[0] is None)
    if example.op.axes.in_place:
        added = example.outputs[0].ndim - example.row.inputs[0].ndim
        kept = {(mapped.inputs[0], mapped.outputs[0]) for mapped in example.axes}
        assert kept >= {(axis, axis + added) for axis in range(example.row.inputs[0].ndim)}


def test_an_op_that_takes_any_order_of_axes_commutes_with_a_transpose(example):
    types = {name: TensorType.of(value) for name, value in example.values.items() if name}
    positions = movable_inputs(example.node, types)
    # The mask of a dropout is drawn in the order that it runs in.
    if not positions or example.op.elementwise or example.row.attrs.get("rate"):
        return
    rank = working_rank(example.node, types, positions)
    placement = moved(example.node, types, positions, (*range(1, rank), 0))
    inputs = [
        None if x is None else x.reshape((1,) * (len(order) - x.ndim) + x.shape).transpose(order)
        for x, order in zip(example.row.inputs, placement.inputs)
    ]
    found = jax.jit(lambda inputs: example.op(*inputs, **placement.attrs))(inputs)
    for result, expected, order in zip(found, example.outputs, placement.outputs):
        assert_same(np.asarray(result), expected.transpose(order or None))


def test_declared_dtypes_and_ranks(example):
    if example.node.subgraphs or example.op.function.__module__.startswith("mstrain.ops.training"):
        return  # No file holds these, or their readers give the hints.
    hints = output_hints(example.node, [None if x is None else Hint.of(x) for x in example.row.inputs])
    for hint, result in zip(hints, example.outputs, strict=True):
        assert hint.dtype == Hint.of(result).dtype and hint.rank in (result.ndim, None)


def test_traits_on_moving_elements(example):
    op, results = example.op, example.outputs
    if not op.selects or op.casts:
        return
    sources = np.concatenate([example.values[name].ravel() for name in value_inputs(example.node)])
    allowed = sources if op.copies else np.append(sources, 0)
    assert all(np.isin(result, allowed).all() for result in results)
    if op.rearranges:
        np.testing.assert_array_equal(np.sort(results[0], None), np.sort(sources))
    if op.reshapes or op.identity:
        np.testing.assert_array_equal(results[0].ravel(), sources)


def test_a_slice_of_a_weight_belongs_to_one_output_channel(example):
    if not (example.op.product or example.op.is_convolution) or example.row.attrs.get("groups", 1) > 1:
        return
    inputs = list(example.row.inputs)
    if len(inputs) < 2 or (axis := output_axis(example.node, 1, inputs[1].ndim)) is None:
        return
    inputs[1] = inputs[1].copy()
    np.moveaxis(inputs[1], axis, 0)[0] += 1
    changed = ~np.isclose(example.run(inputs)[0], example.outputs[0])
    channels = [other for other, size in enumerate(changed.shape) if size == inputs[1].shape[axis]]
    assert changed.any() and any(not np.moveaxis(changed, other, 0)[1:].any() for other in channels)
