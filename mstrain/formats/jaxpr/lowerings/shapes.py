"""Primitives that rearrange elements."""

from collections.abc import Sequence

import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import INT, JaxprBuilder, TracedValue, with_axis
from mstrain.formats.jaxpr.lowerings.table import Equation, lowers


@lowers("reshape", "squeeze")
def _reshape(at: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    if eq.primitive == "reshape" and eq.params["dimensions"]:
        x = at.transpose(x, eq.params["dimensions"])
    return at.reshape(x, eq.shape)


@lowers("transpose")
def _transpose(at: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    return at.transpose(x, eq.params["permutation"])


@lowers("broadcast_in_dim")
def _broadcast(at: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    x = at.unexpanded(x)
    axes = dims.normalized(eq.params["broadcast_dimensions"])
    sizes = dict(zip(axes, x.shape))
    x = at.transpose(x, np.argsort(axes).tolist())
    return at.expand(at.reshape(x, [sizes.get(axis, 1) for axis in range(len(eq.shape))]), eq.shape)


@lowers("tile")
def _tile(at: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    return at.emit("Tile", [x], eq.shape, repeats=at.numbers(eq.params["reps"]))


@lowers("concatenate")
def _concatenate(at: JaxprBuilder, eq: Equation, *parts: TracedValue) -> TracedValue:
    return at.emit("Concat", parts, eq.shape, axis=int(eq.params["dimension"]))


@lowers("stack")
def _stack(at: JaxprBuilder, eq: Equation, *parts: TracedValue) -> TracedValue:
    axis = int(eq.params["axis"])
    return at.emit("Concat", [at.reshape(x, with_axis(eq.shape, axis, 1)) for x in parts], eq.shape, axis=axis)


@lowers("split")
def _split(at: JaxprBuilder, eq: Equation, x: TracedValue) -> Sequence[TracedValue]:
    return at.emit_many("Split", [x], eq.results, axis=int(eq.params["axis"]), sizes=at.numbers(eq.params["sizes"]))


@lowers("unstack")
def _unstack(at: JaxprBuilder, eq: Equation, x: TracedValue) -> Sequence[TracedValue]:
    axis, count = int(eq.params["axis"]), len(eq.results)
    parts = at.emit_many(
        "Split", [x], [x._replace(shape=with_axis(x.shape, axis, 1))] * count, axis=axis, sizes=(1,) * count
    )
    return [at.reshape(part, eq.shape) for part in parts]


@lowers("slice")
def _slice(at: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    bounds = zip(eq.params["start_indices"], eq.params["limit_indices"], eq.params["strides"] or (1,) * x.ndim)
    for axis, start_end_step in enumerate(bounds):
        x = at.slice(x, axis, *dims.normalized(start_end_step))
    return x


def reverse(at: JaxprBuilder, x: TracedValue, axes: Sequence[int]) -> TracedValue:
    back, before_first = (-1,) * len(axes), (int(np.iinfo(INT).min),) * len(axes)
    return at.emit("Slice", [x], x.shape, starts=back, ends=before_first, axes=dims.normalized(axes), steps=back)


@lowers("rev")
def _reverse(at: JaxprBuilder, eq: Equation, x: TracedValue) -> TracedValue:
    return reverse(at, x, eq.params["dimensions"]) if eq.params["dimensions"] else x


@lowers("pad")
def _pad(at: JaxprBuilder, eq: Equation, x: TracedValue, fill: TracedValue) -> TracedValue:
    widths = []
    for axis, (before, after, between) in enumerate(eq.params["padding_config"]):
        if between and x.shape[axis] != 0:
            cells = at.reshape(x, with_axis(x.shape, axis, x.shape[axis], 1))
            cells = at.pad(cells, with_axis(((0, 0),) * cells.ndim, axis + 1, (0, between)), fill)
            x = at.reshape(cells, with_axis(x.shape, axis, x.shape[axis] * (between + 1)))
            x = at.slice(x, axis, 0, x.shape[axis] - between)
        widths.append((before, after))
    return at.pad(x, widths, fill)
