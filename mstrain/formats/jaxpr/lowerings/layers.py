"""Matrix products, convolutions and pools."""

import math
from collections.abc import Sequence

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import JaxprBuilder, TracedValue, UnsupportedError
from mstrain.formats.jaxpr.lowerings.shapes import reverse
from mstrain.formats.jaxpr.lowerings.table import Equation, lowers
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.graph.windows import Ints, Pads, filter_perm, image_perm, inverse, permuted


@lowers("dot_general")
def _dot(builder: JaxprBuilder, eq: Equation, a: TracedValue, b: TracedValue) -> TracedValue:
    summed, stacked = ([dims.normalized(axes) for axes in pair] for pair in eq.params["dimension_numbers"])
    sides = [
        (builder.cast(x, eq.dtype), stack, tuple(axis for axis in range(x.ndim) if axis not in inner + stack), inner)
        for x, stack, inner in zip((a, b), stacked, summed)
    ]
    # A dense layer has its data on the left, where `vmap` of `weight @ x` leaves it on the right.
    swapped = a.name not in builder.on_data and b.name in builder.on_data
    (a, a_stack, rows, a_inner), (b, b_stack, columns, b_inner) = sides[::-1] if swapped else sides
    stack, row_sizes, column_sizes = permuted(a.shape, a_stack), permuted(a.shape, rows), permuted(b.shape, columns)
    depth, width = math.prod(permuted(a.shape, a_inner)), math.prod(column_sizes)
    height = (math.prod(row_sizes),) if stack or not rows else row_sizes
    a = builder.reshape(builder.transpose(a, (*a_stack, *rows, *a_inner)), (*stack, *height, depth))
    flipped = bool(columns) and b_inner[-1:] == (b.ndim - 1,)
    order, matrix = ((*columns, *b_inner), (width, depth)) if flipped else ((*b_inner, *columns), (depth, width))
    b = builder.reshape(builder.transpose(b, (*b_stack, *order)), (*stack, *matrix))
    y = builder.emit("MatMul", [a, b], (*stack, *height, width), transpose_b=flipped)
    y = builder.reshape(y, (*stack, *row_sizes, *column_sizes))
    start, middle = len(stack), len(stack) + len(rows)
    return builder.transpose(y, (*range(start), *range(middle, y.ndim), *range(start, middle))) if swapped else y


def _ints(values: Sequence[dims.Dim]) -> Ints:
    if not dims.is_static(*values):
        raise UnsupportedError("its window depends on the batch size")
    return dims.normalized(values)


def _padded_by(builder: JaxprBuilder, x: TracedValue, layout: str, pads: Sequence[Sequence[int]]) -> TracedValue:
    widths = [(0, 0), (0, 0), *pads]
    return builder.pad(x, [widths[axis] for axis in image_perm(x.ndim, Layout.CHANNELS_FIRST, layout)])


def _by_sign(pads: Sequence[Sequence[int]]) -> tuple[Pads, Pads]:
    """The parts of `pads` that add cells, and those that remove some."""
    return tuple((max(a, 0), max(b, 0)) for a, b in pads), tuple((min(a, 0), min(b, 0)) for a, b in pads)


@lowers("conv_general_dilated")
def _convolution(builder: JaxprBuilder, eq: Equation, x: TracedValue, w: TracedValue) -> TracedValue:
    if eq.params["batch_group_count"] != 1 or x.ndim < 3:
        raise UnsupportedError("batch groups, and convolutions without space axes, have no op")
    # Each spec lists the axes of its operand in the order of NCHW or OIHW.
    x_spec, w_spec, y_spec = map(dims.normalized, eq.params["dimension_numbers"])
    layout = Layout.CHANNELS_FIRST if x_spec[1] == 1 else Layout.CHANNELS_LAST
    to_layout = image_perm(x.ndim, Layout.CHANNELS_FIRST, layout)
    x, w = builder.transpose(builder.cast(x, eq.dtype), permuted(x_spec, to_layout)), builder.cast(w, eq.dtype)
    y_order = permuted(y_spec, to_layout)
    strides, spread, dilations = (_ints(eq.params[key]) for key in ("window_strides", "lhs_dilation", "rhs_dilation"))
    pads, groups = [_ints(pair) for pair in eq.params["padding"]], _ints([eq.params["feature_group_count"]])[0]
    perms = {order: permuted(w_spec, filter_perm(w.ndim, FilterLayout.OIS, order)) for order in FilterLayout}
    if max(spread) > 1:
        y = _transposed(
            builder, x, builder.transpose(w, perms[FilterLayout.SIO]), layout, spread, pads, dilations, groups
        )
        for axis, stride in zip(inverse(to_layout)[2:], strides):
            y = builder.slice(y, axis, 0, y.shape[axis], stride)
    else:
        order = next((order for order, perm in perms.items() if perm == tuple(range(w.ndim))), FilterLayout.SIO)
        added, removed = _by_sign(pads)
        inputs = _padded_by(builder, x, layout, removed), builder.transpose(w, perms[order])
        attrs = {"strides": strides, "pads": added, "dilations": dilations, "groups": groups}
        y = builder.emit("Conv", inputs, permuted(eq.shape, y_order), layout=layout, filter_layout=order, **attrs)
    return builder.transpose(y, inverse(y_order))


def _transposed(
    builder: JaxprBuilder,
    x: TracedValue,
    w: TracedValue,
    layout: str,
    spread: Ints,
    pads: list[Ints],
    dilations: Ints,
    groups: int,
) -> TracedValue:
    """A Conv of stride 1 over an input with its cells `spread` out: the adjoint of a Conv with the mirrored filter."""
    *window, inputs, outputs = w.shape
    rank = len(window)
    w = reverse(builder, w, range(rank))
    if groups == 1:
        w = builder.transpose(w, (*range(rank), rank + 1, rank))
    else:
        w = builder.transpose(
            builder.reshape(w, (*window, inputs, groups, outputs // groups)), (*range(rank), rank + 2, rank + 1, rank)
        )
        w = builder.reshape(w, (*window, outputs // groups, groups * inputs))
    reaches = [(extent - 1) * dilation for extent, dilation in zip(window, dilations)]
    crops, beyond = _by_sign([(reach - before, reach - after) for reach, (before, after) in zip(reaches, pads)])
    batch, _, *sizes = permuted(x.shape, image_perm(x.ndim, layout, Layout.CHANNELS_FIRST))
    space = [
        (size - 1) * step + reach + 1 - sum(crop) for size, step, reach, crop in zip(sizes, spread, reaches, crops)
    ]
    shape = permuted((batch, outputs, *space), image_perm(x.ndim, Layout.CHANNELS_FIRST, layout))
    y = builder.emit(
        "ConvTranspose", [x, w], shape, layout=layout, strides=spread, pads=crops, dilations=dilations, groups=groups
    )
    return _padded_by(builder, y, layout, [(-before, -after) for before, after in beyond])


@lowers("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    window, strides, dilations = (
        _ints(eq.params[key]) for key in ("window_dimensions", "window_strides", "window_dilation")
    )
    kind = eq.primitive.removeprefix("reduce_window_")
    if max(eq.params["base_dilation"], default=1) > 1 or (kind != "max" and x.dtype.kind != "f"):
        raise UnsupportedError("pools over a dilated input, and sums or minima of integers, have no op")
    pads, removed = _by_sign([_ints(pair) for pair in eq.params["padding"]])
    x = builder.pad(x, removed)
    moving = [axis for axis in range(x.ndim) if (window[axis], strides[axis], pads[axis]) != (1, 1, (0, 0))]
    if not moving:
        return x
    layout, space = Layout.CHANNELS_LAST, slice(moving[0], moving[-1] + 1)
    if moving[0] == 2 and moving[-1] == x.ndim - 1:
        layout = Layout.CHANNELS_FIRST

    def image(shape: dims.Shape) -> dims.Shape:
        """All the axes before the window's count as examples, and all after as channels."""
        if layout == Layout.CHANNELS_FIRST:
            return shape
        return math.prod(shape[: space.start]), *shape[space], math.prod(shape[space.stop :])

    attrs = {"window": window[space], "strides": strides[space], "pads": pads[space], "dilations": dilations[space]}
    x = builder.reshape(builder.elementwise("Neg", x) if kind == "min" else x, image(x.shape))
    if kind == "sum":
        y = builder.emit("AvgPool", [x], image(eq.shape), layout=layout, count_pads=True, **attrs)
        y = builder.elementwise("Mul", y, math.prod(window))
    else:
        y = builder.emit("MaxPool", [x], image(eq.shape), layout=layout, **attrs)
    return builder.reshape(builder.elementwise("Neg", y) if kind == "min" else y, eq.shape)
