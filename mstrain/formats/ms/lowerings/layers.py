"""Convolutions, products, pools, normalisations and resizing."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mstrain.formats.ms.lowerings.traced import traced
from mstrain.formats.ms.table import MOST_POOL_PADS, put, row_for
from mstrain.formats.ms.writing import Unwritable, Values, Writing, lowers
from mstrain.graph import Node, Ref
from mstrain.graph.enums import FilterLayout, Layout, Padding, Reduction, Rounding
from mstrain.graph.windows import Geometry, filter_perm, geometry, image_perm, inverse
from mstrain.ops import OPS, attributes
from mstrain.ops.convolution import transposed_pads
from mstrain.ops.resize import Aspect, Coordinates, Interpolation, Nearest, resize

_WINDOWED = (
    "Conv",
    "ConvTranspose",
    "ConvInputGrad",
    "ConvWeightGrad",
    "MaxPool",
    "AvgPool",
    "MaxPoolGrad",
    "AvgPoolGrad",
)
_NORMS = ("BatchNorm", "BatchNormTraining", "BatchNormGrad")
_ONE_ROW = {"window": 1, "strides": 1, "dilations": 1, "sizes": 1, "output_pads": 0, "pads": (0, 0)}


def in_lite_layout(w: Writing, node: Node) -> list[str] | None:
    """Lower a node whose images or filters are not as Lite has them: channels last, and with two space axes."""
    definition, attrs = OPS[node.op], attributes(node)
    if not definition.images:
        return None
    rank = w.rank(node.inputs[definition.images[0]])
    layout, order = attrs["layout"], attrs.get("filter_layout", FilterLayout.OSI)
    # At rank 2, Lite moves the running variance toward the biased estimate.
    added = 4 - rank if node.op in (*_WINDOWED, *_NORMS) and (rank == 3 or (rank == 2 and attrs.get("unbiased"))) else 0
    if layout == Layout.CHANNELS_LAST and order == FilterLayout.OSI and not added:
        if node.op in _WINDOWED and rank != 4:
            raise Unwritable(f"Lite has it for one or two space axes, not for {rank - 2}")
        return None
    images, filters = image_perm(rank, layout, Layout.CHANNELS_LAST), filter_perm(max(rank, 2), order, FilterLayout.OSI)
    axes = tuple(range(1, 1 + added))
    inputs = list(node.inputs)
    for positions, perm in ((definition.images, images), (definition.filters, filters)):
        for position in filter(node.input, positions):
            moved = w("Transpose", inputs[position], perm=perm)
            inputs[position] = w("Unsqueeze", moved, axes=axes) if added else moved
    changes: dict[str, Any] = {
        key: (one, *attrs[key])
        for key, one in _ONE_ROW.items()
        if added and isinstance(attrs.get(key), tuple) and attrs[key]
    }
    changes |= {
        key: value
        for key, value in (("layout", Layout.CHANNELS_LAST), ("filter_layout", FilterLayout.OSI))
        if key in attrs
    }
    outputs = w.again(node, *inputs, **changes)
    for positions, perm in ((definition.image_outputs, images), (definition.filter_outputs, filters)):
        for position in filter(node.output, positions):
            flat = w("Squeeze", outputs[position], axes=axes) if added else outputs[position]
            outputs[position] = w("Transpose", flat, perm=inverse(perm))
    return outputs


def path_of(sizes: tuple[int, ...], window: tuple[int, ...], attrs: Mapping[str, Any]) -> Geometry:
    given = {key: attrs[key] for key in ("strides", "pads", "dilations", "rounding") if key in attrs}
    return geometry(sizes, window, **given)


def _in_floats(w: Writing, node: Node) -> Values:
    """Lower a node with integer inputs, which Lite has only for floats."""
    if all(w.dtype(name).kind == "f" for name in node.inputs if name):
        return None
    return w.cast(w.again(node, *(name and w.cast(name) for name in node.inputs))[0], w.dtype(node.outputs[0]))


def _without_bias(w: Writing, node: Node, channels: int | None) -> Values:
    """Lower a layer whose bias Lite's op cannot take. Its training runtime updates only a bias of its own."""
    bias = node.input(2)
    if not bias or (w.is_fixed(bias) and w.shape(bias) == (channels,)):
        return None
    y = w.again(node, *node.inputs[:2])[0]
    per_channel = node.op != "MatMul" or (w.rank(y) > 1 and w.shape(bias) == (channels,))
    return w("BiasAdd" if per_channel else "Add", y, bias)


@lowers("Conv", "ConvTranspose")
def _convolution(w: Writing, node: Node) -> Values:
    (x, weight), attrs = node.inputs[:2], attributes(node)
    shape, groups, channels = w.sizes(weight), attrs["groups"], w.sizes(node.outputs[0], [3])[0]
    if values := _in_floats(w, node) or _without_bias(w, node, channels):
        return values
    if groups > 1 and (shape[0], shape[3]) != (groups, 1) and not w.training:
        return _by_groups(w, node)
    if node.op == "ConvTranspose":
        if shape[3] == 1 and max(attrs["dilations"], default=1) > 1:
            # Lite's depthwise form has no dilation, so the filter gets zeros between its taps.
            spread = w("Pad", weight, pads=(0, 0, 1, 1), axes=(1, 2))
            for axis, dilation in enumerate(attrs["dilations"], 1):
                taps = np.arange((shape[axis] - 1) * dilation + 1)
                spread = w(
                    "Gather", spread, w.ints(np.where(taps % dilation, shape[axis], taps // dilation)), axis=axis
                )
            return w.again(node, x, spread, *node.inputs[2:], dilations=())
        if isinstance(attrs["pads"], str) and attrs["pads"] != Padding.VALID:
            strides, dilations, extras = (
                attrs[key] or (one, one) for key, one in (("strides", 1), ("dilations", 1), ("output_pads", 0))
            )
            spans = [(size - 1) * dilation + 1 + extra for size, dilation, extra in zip(shape[1:3], dilations, extras)]
            return w.again(node, pads=transposed_pads(attrs["pads"], (1, 1), strides, spans))
        if not isinstance(attrs["pads"], str) and np.min(attrs["pads"]) < 0:
            before, after = np.maximum(np.negative(attrs["pads"]), 0).T.tolist()
            y = w.again(node, x, weight, pads=tuple((max(a, 0), max(b, 0)) for a, b in attrs["pads"]))[0]
            y = w("Pad", y, pads=(*before, *after), axes=(1, 2))
            return w("BiasAdd", y, node.inputs[2]) if node.input(2) else y
    elif attrs["pads"] == Padding.SAME_LOWER:
        sizes = w.sizes(x, [1, 2]) if max(attrs["strides"], default=1) > 1 else (1, 1)
        return w.again(node, pads=path_of(sizes, shape[1:3], attrs).pads)
    elif not isinstance(attrs["pads"], str) and np.min(attrs["pads"]) < 0:
        padded = w("Pad", x, pads=tuple(np.transpose(attrs["pads"]).reshape(-1).tolist()), axes=(1, 2))
        return w.again(node, padded, *node.inputs[1:], pads=Padding.VALID)
    # With VALID, Lite's transposed convolution forgets its dilation.
    mode = {"pad_mode": "PAD"} if node.op == "ConvTranspose" else {}
    return put(w, node, kernel_size=shape[1:3], in_channel=w.shape(x)[3], out_channel=channels, format="NHWC", **mode)


def _by_groups(w: Writing, node: Node) -> Values:
    """One convolution for each group. Lite 2.7's grouped one is wrong past the first example, and 2.0 cannot resize it."""
    groups = node.attrs["groups"]

    def split(name: str, axis: int) -> list[str]:
        pieces = w.many("Split", groups, name, axis=axis, count=groups)
        if name in w.source.variables:
            # A weight that is in Lite's layout already stays whole, under its name.
            pieces = list(map(w.like, pieces))
            w.emit("Split", [name], pieces, output_num=groups, size_splits=w.sizes(pieces[0], [0]) * groups)
        return pieces

    parts = [split(name, axis) for name, axis in zip(node.inputs, (3, 0, 0)) if name]
    return w("Concat", *(w.again(node, *inputs, groups=1)[0] for inputs in zip(*parts)), axis=3)


@lowers("MatMul")
def _matmul(w: Writing, node: Node) -> Values:
    a, b = node.inputs[:2]
    if values := _in_floats(w, node) or _without_bias(
        w, node, w.shape(node.outputs[0])[-1] if min(w.rank(a), w.rank(b)) > 1 else None
    ):
        return values
    if w.rank(a) == 1:
        return w("Squeeze", w.again(node, w("Unsqueeze", a, axes=(0,)), b)[0], axes=(-2 if w.rank(b) > 1 else -1,))
    if w.rank(b) == 1:
        return w("Squeeze", w.again(node, a, w("Unsqueeze", b, axes=(1,)))[0], axes=(-1,))
    return put(w, node)


@lowers("BiasAdd")
def _bias_add(w: Writing, node: Node) -> Values:
    return put(w, node.replace(inputs=(node.inputs[0], w.reshape(node.inputs[1], (w.types[node.inputs[1]].size,)))))


@lowers("Einsum")
def _einsum(w: Writing, node: Node) -> Values:
    """A product of two operands without repeated or lone letters is a MatMul between Transposes."""
    terms, _, result = node.attrs["equation"].replace(" ", "").partition("->")
    words = terms.split(",")
    letters = "".join(words) + result
    if (
        len(words) != 2
        or not result
        or "." in letters
        or any(len(set(word)) < len(word) for word in words)
        or any(letters.count(c) < 2 for c in letters)
    ):
        return traced(w, node)
    left, right = words
    shared, summed = ([c for c in left if c in right and (c in result) == kept] for kept in (True, False))
    rows, columns = ([c for c in word if c not in other] for word, other in (words, words[::-1]))
    shapes = [w("Shape", name) for name in node.inputs]

    def sizes(side: int, chosen: list[str]) -> list[str]:
        return [w("Gather", shapes[side], w.ints(words[side].index(c))) for c in chosen]

    def matrices(side: int, first: list[str], second: list[str]) -> str:
        moved = w("Transpose", node.inputs[side], perm=tuple(words[side].index(c) for c in shared + first + second))
        merged = (
            functools.reduce(lambda a, b: w("Mul", a, b), sizes(side, group), w.ints(1)) for group in (first, second)
        )
        return w("Reshape", moved, shape=Ref(w("Concat", *sizes(side, shared), *merged, axis=0)))

    product = w("MatMul", matrices(0, rows, summed), matrices(1, summed, columns))
    leading = [w("Maximum", a, b) for a, b in zip(sizes(0, shared), sizes(1, shared))]
    product = w("Reshape", product, shape=Ref(w("Concat", *leading, *sizes(0, rows), *sizes(1, columns), axis=0)))
    return w("Transpose", product, perm=tuple((shared + rows + columns).index(c) for c in result))


@lowers("MaxPool", "AvgPool")
def _pool(w: Writing, node: Node) -> Values:
    x, attrs = node.inputs[0], attributes(node)
    window, strides, pads = attrs["window"], attrs["strides"] or (1, 1), attrs["pads"]
    if values := _in_floats(w, node):
        return values
    if max(attrs["dilations"], default=1) > 1:
        return traced(w, node)
    if isinstance(pads, str):
        if pads == Padding.SAME and not attrs.get("count_pads"):
            return put(w, node.replace(attrs={**attrs, "rounding": Rounding.FLOOR}), format="NHWC")
        sizes = w.sizes(x, [1, 2]) if pads != Padding.VALID and max(strides) > 1 else window
        return w.again(node, pads=path_of(sizes, window, attrs).pads)
    flat, rounding = tuple(np.transpose(pads).reshape(-1).tolist()), attrs["rounding"]
    if rounding == Rounding.CEIL and any(
        after + stride > size for (_, after), stride, size in zip(pads, strides, window)
    ):
        # A last window could start in the pads, and Lite would keep it.
        path = path_of(w.sizes(x, [1, 2]), window, attrs)
        if node.op == "MaxPool" or not attrs["count_pads"]:
            return w.again(node, pads=path.reach, rounding=Rounding.FLOOR)
        overhang = tuple((0, cells) for cells in path.overhang)
        return w.again(
            node, w("Pad", x, pads=flat, axes=(1, 2)), pads=overhang, rounding=Rounding.FLOOR, count_pads=False
        )
    rounding = Rounding.FLOOR if rounding == Rounding.FLOOR else Rounding.CEIL_ALL
    if any(flat) and (attrs.get("count_pads") or max(flat) > MOST_POOL_PADS):
        if node.op == "AvgPool" and not attrs["count_pads"]:
            raise Unwritable(f"Lite's pools take at most {MOST_POOL_PADS} cells of padding")
        padded = w("Pad", x, 0 if node.op == "AvgPool" else float(np.finfo(np.float32).min), pads=flat, axes=(1, 2))
        return w.again(node, padded, pads=Padding.VALID, rounding=rounding)
    return put(w, node.replace(attrs={**attrs, "rounding": rounding}), format="NHWC")


@lowers("BatchNorm")
def _batch_norm(w: Writing, node: Node) -> Values:
    x, scale, offset, mean, var = node.inputs
    shape = w.sizes(x, [-1])
    if w.rank(x) not in (2, 4) or not all(
        w.is_fixed(name) and w.shape(name) == shape for name in node.inputs[1:] if name
    ):
        y = w("Mul", w("Sub", x, mean), w("Rsqrt", w("Add", var, node.attrs["epsilon"])))
        return _scaled(w, y, scale, offset)
    inputs = x, scale or w.literal(np.ones(shape)), offset or w.literal(np.zeros(shape)), mean, var
    return put(w, node.replace(inputs=inputs))


def _scaled(w: Writing, x: str, scale: str, offset: str) -> str:
    x = w("Mul", x, scale) if scale else x
    return w("Add", x, offset) if offset else x


def _standardized(w: Writing, x: str, axes: tuple[int, ...], epsilon: float) -> tuple[str, str, str]:
    mean = w("Reduce", x, kind=Reduction.MEAN, axes=axes, keepdims=True)
    centred = w("Sub", x, mean)
    var = w("Reduce", w("Square", centred), kind=Reduction.MEAN, axes=axes, keepdims=True)
    return w("Mul", centred, w("Rsqrt", w("Add", var, epsilon))), mean, var


@lowers("LayerNorm")
def _layer_norm(w: Writing, node: Node) -> Values:
    x, scale, offset = (node.input(position) for position in range(3))
    axis = attributes(node)["axis"] % w.rank(x)
    shape = w.shape(scale or offset) if scale or offset else w.shape(x)[axis:]
    fits = (
        shape and None not in shape and shape == w.shape(x)[-len(shape) :] and (not offset or w.shape(offset) == shape)
    )
    # Only Lite's training runtime fills the mean and variance.
    if not fits or (not w.training and any(node.outputs[1:])):
        y, *moments = _standardized(w, x, tuple(range(axis, w.rank(x))), node.attrs["epsilon"])
        return w(node.op, *node.inputs, **node.attrs) if fits else _scaled(w, y, scale, offset), *moments
    sizes = w.sizes(x, slice(-len(shape), None))
    inputs = x, scale or w.literal(np.ones(sizes)), offset or w.literal(np.zeros(sizes))
    outputs = (node.output(0), node.output(1), node.output(2)) if w.training else node.outputs[:1]
    node = node.replace(inputs=inputs, outputs=outputs, attrs={**node.attrs, "axis": axis})
    return put(w, node, begin_params_axis=w.rank(x) - len(shape), elementwise_affine=True)


@lowers("GroupNorm")
def _group_norm(w: Writing, node: Node) -> Values:
    x, (channels,) = node.inputs[0], w.sizes(node.inputs[0], [-1])
    groups = attributes(node)["groups"] or channels
    grouped = w("Reshape", x, shape=(0, -1, groups, channels // groups), copy_zeros=True)
    y = w.reshape_like(_standardized(w, grouped, (1, 3), node.attrs["epsilon"])[0], x)
    return _scaled(w, y, node.input(1), node.input(2))


@lowers("LRN")
def _local_response_norm(w: Writing, node: Node) -> Values:
    x, attrs = node.inputs[0], node.attrs
    if w.rank(x) == 4 and attrs["size"] % 2:
        fields = {"depth_radius": attrs["size"] // 2, "alpha": attrs["alpha"] / attrs["size"]}
        return w.emit("LRN", [x], node.outputs, **fields, bias=attrs["bias"], beta=attrs["beta"])
    return traced(w, node)


@lowers("Resize")
def _resize(w: Writing, node: Node) -> Values:
    x, attrs, rank = node.inputs[0], attributes(node), w.rank(node.inputs[0])
    w.fixed_attrs(node.replace(attrs={key: value for key, value in attrs.items() if key != "sizes"}))
    axes = [axis % rank for axis in attrs["axes"] or range(rank)]
    ratios = [[e.types[node.outputs[0]].shape[axis] / e.types[x].shape[axis] for e in w.examples] for axis in axes]
    scales = attrs["scales"] if not attrs["sizes"] else ()
    changed = [i for i, ratio in enumerate(ratios) if set(ratio) != {1} or (scales and scales[i] != 1) or attrs["roi"]]
    if not changed:
        return x
    resized = sorted(axes[index] for index in changed)
    exact = all(math.isclose(ratio, scale) for found, scale in zip(ratios, scales) for ratio in found)
    if values := _in_floats(w, node):
        return values
    # With aligned corners, Lite divides by zero for a single row or column.
    exact &= attrs["coordinates"] != Coordinates.ALIGN_CORNERS or 1 not in w.shape(node.outputs[0])[1:]
    if rank == 4 and len(resized) <= 2 and 0 not in resized and exact and (plain := _plain_resize(attrs, ratios)):
        space = (1, 2) if set(resized) <= {1, 2} else (2, 3) if set(resized) <= {2, 3} else (1, 3)
        perm = (0, *space, 6 - sum(space))
        if scales:
            factors = [scales[axes.index(axis)] if axis in axes else 1 for axis in space]
            sizes = w.cast(w("Mul", w.cast(w("Gather", w("Shape", x), w.ints(space))), w.literal(factors)), np.int32)
        else:
            places = [rank + axes.index(axis) if axis in axes else axis for axis in space]
            sizes = w("Gather", w("Concat", w("Shape", x), w.ints(attrs["sizes"]), axis=0), w.ints(places))
        if perm == (0, 1, 2, 3):
            return put(w, node.replace(attrs={**plain, "sizes": Ref(sizes), "axes": (1, 2)}), format="NHWC")
        y = w("Resize", w("Transpose", x, perm=perm), **plain, sizes=Ref(sizes), axes=(1, 2))
        return w("Transpose", y, perm=inverse(perm))
    if attrs["coordinates"] == Coordinates.TF_CROP_AND_RESIZE or attrs["aspect"] != Aspect.STRETCH:
        return traced(w, node)
    # Any other resize is linear along each axis, and its matrix is what it makes of the identity.
    w.fixed_attrs(node)
    for index in changed:
        axis = axes[index]
        one_axis = {key: attrs[key][index : index + 1] for key in ("sizes", "scales")}
        matrix = np.asarray(resize(jnp.eye(w.sizes(x, [axis])[0]), **{**attrs, **one_axis, "axes": (1,)}))
        if attrs["mode"] == Interpolation.NEAREST:
            x = w("Gather", x, w.ints(matrix.argmax(0)), axis=axis)
        else:
            swap = tuple({axis: rank - 1, rank - 1: axis}.get(other, other) for other in range(rank))
            x = w("Transpose", w("MatMul", w("Transpose", x, perm=swap), w.literal(matrix)), perm=swap)
    return x


def _plain_resize(attrs: Mapping[str, Any], ratios: list[list[float]]) -> dict[str, Any] | None:
    """The attributes of an equal Resize that Lite has."""
    found = {key: attrs[key] for key in ("mode", "coordinates", "nearest", "cubic_slope")}
    shrinks = min(map(min, ratios)) < 1
    if (attrs["antialias"] and shrinks) or attrs["exclude_outside"] or attrs["aspect"] != Aspect.STRETCH:
        return None
    if found["coordinates"] == Coordinates.HALF_PIXEL_SYMMETRIC or (
        found["coordinates"] == Coordinates.PYTORCH_HALF_PIXEL and not shrinks
    ):
        found["coordinates"] = Coordinates.HALF_PIXEL
    if found["mode"] == Interpolation.NEAREST and found["coordinates"] == Coordinates.HALF_PIXEL:
        whole = all(len(set(ratio)) == 1 and ratio[0].is_integer() for ratio in ratios)
        if whole and found["nearest"] in (Nearest.ROUND_PREFER_FLOOR, Nearest.ROUND_PREFER_CEIL):
            found |= {"coordinates": Coordinates.ASYMMETRIC, "nearest": Nearest.FLOOR}
    return found if row_for(Node("Resize", (), (), {**found, "axes": (1, 2)})) else None
