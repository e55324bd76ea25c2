"""Primitives that rearrange elements."""

from collections.abc import Sequence

import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import INT, JaxprBuilder, TracedValue, with_axis
from mstrain.formats.jaxpr.lowerings.table import Equation, lowers


@lowers("reshape", "squeeze")
def _reshape(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    if eq.primitive == "reshape" and eq.params["dimensions"]:
        x = builder.transpose(x, eq.params["dimensions"])
    return builder.reshape(x, eq.shape)


@lowers("transpose")
def _transpose(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    return builder.transpose(x, eq.params["permutation"])


@lowers("broadcast_in_dim")
def _broadcast(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    x = builder.unexpanded(x)
    axes = dims.normalized(eq.params["broadcast_dimensions"])
    sizes = dict(zip(axes, x.shape))
    x = builder.transpose(x, np.argsort(axes).tolist())
    return builder.expand(builder.reshape(x, [sizes.get(axis, 1) for axis in range(len(eq.shape))]), eq.shape)


@lowers("tile")
def _tile(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    return builder.emit("Tile", [x], eq.shape, repeats=builder.numbers(eq.params["reps"]))


@lowers("concatenate")
def _concatenate(builder: JaxprBuilder, eq: Equation, *parts: TracedValue) -> TracedValue:
    return builder.emit("Concat", parts, eq.shape, axis=int(eq.params["dimension"]))


@lowers("stack")
def _stack(builder: JaxprBuilder, eq: Equation, *parts: TracedValue) -> TracedValue:
    axis = int(eq.params["axis"])
    return builder.emit(
        "Concat", [builder.reshape(x, with_axis(eq.shape, axis, 1)) for x in parts], eq.shape, axis=axis
    )


@lowers("split")
def _split(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> Sequence[TracedValue]:
    return builder.emit_many(
        "Split", [x], eq.results, axis=int(eq.params["axis"]), sizes=builder.numbers(eq.params["sizes"])
    )


@lowers("unstack")
def _unstack(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> Sequence[TracedValue]:
    axis, count = int(eq.params["axis"]), len(eq.results)
    parts = builder.emit_many(
        "Split", [x], [x._replace(shape=with_axis(x.shape, axis, 1))] * count, axis=axis, sizes=(1,) * count
    )
    return [builder.reshape(part, eq.shape) for part in parts]


@lowers("slice")
def _slice(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    bounds = zip(eq.params["start_indices"], eq.params["limit_indices"], eq.params["strides"] or (1,) * x.ndim)
    for axis, start_end_step in enumerate(bounds):
        x = builder.slice(x, axis, *dims.normalized(start_end_step))
    return x


def reverse(builder: JaxprBuilder, x: TracedValue, axes: Sequence[int]) -> TracedValue:
    back, before_first = (-1,) * len(axes), (int(np.iinfo(INT).min),) * len(axes)
    return builder.emit("Slice", [x], x.shape, starts=back, ends=before_first, axes=dims.normalized(axes), steps=back)


@lowers("rev")
def _reverse(builder: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    return reverse(builder, x, eq.params["dimensions"]) if eq.params["dimensions"] else x


@lowers("pad")
def _pad(builder: JaxprBuilder, eq: Equation, x: TracedValue, fill: TracedValue) -> TracedValue:
    widths = []
    for axis, (before, after, between) in enumerate(eq.params["padding_config"]):
        if between and x.shape[axis] != 0:
            cells = builder.reshape(x, with_axis(x.shape, axis, x.shape[axis], 1))
            cells = builder.pad(cells, with_axis(((0, 0),) * cells.ndim, axis + 1, (0, between)), fill)
            x = builder.reshape(cells, with_axis(x.shape, axis, x.shape[axis] * (between + 1)))
            x = builder.slice(x, axis, 0, x.shape[axis] - between)
        widths.append((before, after))
    return builder.pad(x, widths, fill)
