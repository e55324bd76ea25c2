"""What each op declares of itself, against what its function does on the rows' examples."""

import jax
import numpy as np
import pytest

from mstrain.graph import Node, TensorType, narrow_dtype
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.ops import OPS
from mstrain.ops.axes import AxisKind
from mstrain.ops.registry import NO_AXIS_MAP, declared_types, inputs_read, mapped_axes, value_inputs
from mstrain.passes.analysis.weight_axes import output_axis
from mstrain.passes.layout.placements import movable_inputs, moved, pinned, working_rank
from tests.ops.rows import FORWARD, ROWS, Y, positive, real, row, whole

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
    # Random numbers are drawn in the order that the op runs in.
    if not positions or example.op.elementwise or example.row.attrs.get("rate") or example.row.op == "RandomDraw":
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
    if example.op.axes is NO_AXIS_MAP:
        return
    dtypes = [None if x is None else x.dtype for x in example.row.inputs]
    declared = declared_types(example.node, dtypes, list(map(np.ndim, example.row.inputs)))
    for (dtype, rank), result in zip(declared, example.outputs, strict=True):
        assert dtype == narrow_dtype(result.dtype) and rank in (result.ndim, None)


def test_only_ops_that_no_model_file_holds_may_lack_an_axis_map():
    """The others would stop the size analysis, the ONNX reader and writer, and rebatching."""
    has_subgraphs = {row.op for row in FORWARD if Node(row.op, (), (), row.attrs).subgraphs}
    assert [row.op for row in FORWARD if OPS[row.op].axes is NO_AXIS_MAP and row.op not in has_subgraphs] == []


def test_an_op_that_treats_examples_alike_and_on_their_own_says_so(example):
    """Or else a model with it would be bound to the batch size of its file."""
    inputs, result = example.row.inputs, example.outputs[0]
    if not any(example.row is each for each in FORWARD) or example.node.subgraphs or example.op.reshapes:
        return
    if not inputs or min(inputs[0].ndim, result.ndim) < 2 or not 1 < len(inputs[0]) == len(result):
        return
    size = len(result)
    copies = ((index, example.run(taken(inputs, [0], [index] * size))[0]) for index in range(size))
    if all(np.allclose(found, result[[index] * size], atol=1e-5) for index, found in copies):
        assert any(
            (axis.inputs[0], axis.outputs[0], axis.kind) == (0, 0, AxisKind.INDEPENDENT) for axis in example.axes
        )


def test_traits_on_moving_elements(example):
    op, results = example.op, example.outputs
    if not op.selects or op.casts:
        return
    sources = np.concatenate([example.values[name].ravel() for name in value_inputs(example.node)])
    allowed = sources if op.copies else np.pad(sources, (0, 1))
    assert all(np.isin(result, allowed).all() for result in results)
    if op.rearranges:
        np.testing.assert_array_equal(np.sort(results[0], None), np.sort(sources))
    if op.reshapes or op.identity:
        np.testing.assert_array_equal(results[0].ravel(), sources)


def test_identities_and_casts_keep_each_element_in_place(example):
    if example.op.keeps_elements:
        (result,) = example.outputs
        np.testing.assert_array_equal(result, example.row.inputs[0].astype(result.dtype), strict=True)
        assert example.op.casts or result.dtype == example.row.inputs[0].dtype


def test_inputs_of_which_only_the_type_is_read(example):
    read = len(inputs_read(example.node))
    if read < len(example.row.inputs):
        found = example.run([*example.row.inputs[:read], *map(np.zeros_like, example.row.inputs[read:])])
        assert_same(found[0], example.outputs[0])


def test_a_host_op_gives_numpy_arrays(example):
    if example.op.host and not example.node.subgraphs and example.row.op != "Gradient":
        results = example.op(*example.row.inputs, **example.row.attrs)
        assert all(isinstance(result, np.ndarray | np.generic) for result in results)


def test_a_resampled_image_of_ones_holds_ones_or_fades_to_its_padding(example):
    if example.op.resamples:
        x, *others = example.row.inputs
        (ones,), (doubled,) = example.run([np.ones_like(x), *others]), example.run([2 * x, *others])
        assert ones.min() >= 0 and np.isclose(ones.max(), 1)
        assert_same(doubled, 2 * example.outputs[0])


def test_products_are_linear_in_each_factor_and_add_their_bias(example):
    if not example.op.product:
        return
    factors = list(example.row.inputs[: 2 if example.op.is_affine else None])
    (bare,) = example.run(factors)
    for position, factor in enumerate(factors):
        assert_same(example.run([*factors[:position], -2 * factor, *factors[position + 1 :]])[0], -2 * bare)
    if len(example.row.inputs) > len(factors):
        assert_same(example.run([*factors, np.ones_like(example.row.inputs[2])])[0], bare + 1)


def test_norms_end_in_a_scale_and_an_offset(example):
    if example.op.normalizes and example.node.input(2):
        x, scale, offset, *others = example.row.inputs
        bare = example.run([x, np.ones_like(scale), np.zeros_like(offset), *others])[0]
        assert_same(example.outputs[0], bare * scale + offset)


def test_quantizers_take_a_scale_and_a_zero_point(example):
    if example.op.quantizes:
        x, scale, *zero_point = example.row.inputs
        levels = np.arange(x.size).reshape(x.shape).astype(x.dtype)
        assert_same(example.run([levels, np.ones_like(scale), *map(np.zeros_like, zero_point)])[0], levels)


def test_recurrent_layers_look_only_back_in_time(example):
    if example.op.recurrent and "direction" not in example.row.attrs:
        x, *others = example.row.inputs
        (outputs, *_), (changed, *_) = example.outputs, example.run([np.concatenate([x[:-1], -x[-1:]]), *others])
        assert outputs.shape[:3] == (len(x), 1, x.shape[1]) and not np.allclose(changed[-1], outputs[-1])
        assert_same(changed[:-1], outputs[:-1])


def test_loops_carry_values_through_a_body(example):
    assert example.op.loops == ("body" in example.row.attrs and not example.op.shape_only)
    if example.op.loops:
        carried = example.row.attrs["carried"]
        assert [y.shape for y in example.outputs[:carried]] == [x.shape for x in example.row.inputs[:carried]]


def test_images_and_filters_follow_the_layouts(example):
    """The op gives the same in the other layouts, if just the inputs and outputs that it lists are transposed."""
    if "layout" not in example.op.defaults:
        return
    types = {name: TensorType.of(value) for name, value in example.values.items() if name}
    placement = pinned(example.node, types, Layout.CHANNELS_FIRST, FilterLayout.OSI)
    inputs = [None if x is None else x.transpose(order) for x, order in zip(example.row.inputs, placement.inputs)]
    found = jax.jit(lambda inputs: example.op(*inputs, **placement.attrs))(inputs)
    for result, expected, order in zip(found, example.outputs, placement.outputs):
        assert_same(np.asarray(result), expected.transpose(order))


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
