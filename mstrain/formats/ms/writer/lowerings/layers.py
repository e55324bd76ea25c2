"""Convolutions and products."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mstrain.formats.decompositions.windows import conv_by_planes, path_of
from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import in_floats, lowers, put
from mstrain.formats.ms.writer.lowerings.traced import traced
from mstrain.formats.ms.writer.lowerings.windows import computed_same_pads, decomposed, flat_pads, same_pads_vary
from mstrain.graph import Node, Ref
from mstrain.graph.enums import FilterLayout, Layout, Padding
from mstrain.graph.windows import Ints, Pads, filter_perm, image_perm, inverse
from mstrain.ops import OPS, attributes
from mstrain.ops.images.convolution import transposed_pads

_GRADIENTS = ("ConvInputGrad", "ConvWeightGrad", "MaxPoolGrad", "AvgPoolGrad")
_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AvgPool", *_GRADIENTS)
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
        if node.op in _GRADIENTS and rank != 4:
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
    if w.rank(x) > 5:
        raise Unwritable(f"Lite has it for up to three space axes, not for {w.rank(x) - 2}")
    if w.rank(x) == 5:
        return in_floats(w, node) or decomposed(conv_by_planes(w, node, w.shape(x), w.sizes(weight)))
    shape, groups, channels = w.sizes(weight), attrs["groups"], w.sizes(node.outputs[0], [3])[0]
    if values := in_floats(w, node) or _without_bias(w, node, channels):
        return values
    if values := (_plainer_conv if node.op == "Conv" else _plainer_conv_transpose)(w, node):
        return values
    if groups > 1 and (shape[0], shape[3]) != (groups, 1):
        return _by_groups(w, node)
    # With VALID, Lite's transposed convolution forgets its dilation.
    mode = {"pad_mode": "PAD"} if node.op == "ConvTranspose" else {}
    return put(w, node, kernel_size=shape[1:3], in_channel=w.shape(x)[3], out_channel=channels, format="NHWC", **mode)


def _plainer_conv(w: Writing, node: Node) -> Values:
    """Lower a Conv whose pads Lite lacks, or gets wrong."""
    (x, weight), attrs = node.inputs[:2], attributes(node)
    pads, window = attrs["pads"], w.sizes(weight, [1, 2])
    strides, dilations = attrs["strides"] or (1, 1), attrs["dilations"] or (1, 1)
    if pads == Padding.VALID:
        return None
    if isinstance(pads, str):
        # Lite's own SAME is sound where one window at most starts in the pads.
        if pads == Padding.SAME and max(dilations) == 1 and all((n - 1) // 2 <= s for n, s in zip(window, strides)):
            return None
        if not same_pads_vary(w, x, strides):
            return w.again(node, pads=path_of(w.shape(x)[1:3], window, attrs).pads)
        widths: Ints | Ref = computed_same_pads(w, node, window)
    else:
        sizes, counts = _least_sizes(w, x), _least_sizes(w, node.outputs[0])
        meets_image = all(map(_always_meets_image, sizes, window, dilations, pads))
        if meets_image and _has_room_for_border(counts, strides, pads):
            return None
        widths = flat_pads(pads)
    return w.again(node, w("Pad", x, pads=widths, axes=(1, 2)), *node.inputs[1:], pads=Padding.VALID)


def _least_sizes(w: Writing, image: str) -> list[float]:
    return [max(w.types.constraints.lower_bound(size), 1) for size in w.types[image].shape[1:3]]


def _always_meets_image(size: float, taps: int, dilation: int, pads: tuple[int, int]) -> bool:
    """Whether every window has a tap inside the image, along one axis. Lite computes garbage for one that has none."""
    reach = (taps - 1) * dilation
    if min(pads) < 0 or max(pads) > reach:
        return False
    # An image that is narrower than the dilation can fall between two taps, unless one of them follows it.
    return size >= dilation or (pads[0] % dilation == 0 and sum(pads) <= reach)


def _has_room_for_border(counts: Sequence[float], strides: Ints, pads: Pads) -> bool:
    """Lite's sliding kernels compute every window that could start in the pads, and write past a result with fewer."""
    return all(before <= count * stride for count, stride, (before, _) in zip(counts, strides, pads))


def _plainer_conv_transpose(w: Writing, node: Node) -> Values:
    """Lower a ConvTranspose whose pads or dilations Lite lacks."""
    (x, weight), attrs = node.inputs[:2], attributes(node)
    (rows, *window, inner), pads, dilations = w.sizes(weight), attrs["pads"], attrs["dilations"] or (1, 1)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations)]
    is_depthwise = (rows, inner) == (attrs["groups"], 1)
    if is_depthwise and w.training:
        return _as_depthwise_conv(w, node, spans)
    if is_depthwise and max(dilations) > 1:
        # Lite's depthwise form has no dilation, so the filter gets zeros between its taps.
        spread = w("Pad", weight, pads=(0, 0, 1, 1), axes=(1, 2))
        for axis, size, dilation, span in zip((1, 2), window, dilations, spans):
            taps = np.arange(span)
            spread = w("Gather", spread, w.ints(np.where(taps % dilation, size, taps // dilation)), axis=axis)
        return w.again(node, x, spread, *node.inputs[2:], dilations=())
    if isinstance(pads, str) and pads != Padding.VALID:
        uncropped = [span + extra for span, extra in zip(spans, attrs["output_pads"] or (0, 0))]
        return w.again(node, pads=transposed_pads(pads, (1, 1), attrs["strides"] or (1, 1), uncropped))
    if not isinstance(pads, str) and np.min(pads) < 0:
        y = w.again(node, x, weight, pads=tuple((max(before, 0), max(after, 0)) for before, after in pads))[0]
        y = w("Pad", y, pads=tuple(max(-cells, 0) for cells in flat_pads(pads)), axes=(1, 2))
        return w("BiasAdd", y, node.inputs[2]) if node.input(2) else y
    if (
        is_depthwise
        and not isinstance(pads, str)
        and not _has_room_for_border(_least_sizes(w, x), attrs["strides"] or (1, 1), pads)
    ):
        return w(
            "Pad", w.again(node, pads=Padding.VALID)[0], pads=tuple(-cells for cells in flat_pads(pads)), axes=(1, 2)
        )
    return None


def _as_depthwise_conv(w: Writing, node: Node, spans: Sequence[int]) -> Values:
    """A depthwise ConvTranspose, which Lite's training runtime gets wrong, as a Conv over cells with zeros between them."""
    (x, weight), attrs = node.inputs[:2], attributes(node)
    strides, extras = attrs["strides"] or (1, 1), attrs["output_pads"] or (0, 0)
    pads = transposed_pads(attrs["pads"], (1, 1), strides, [span + extra for span, extra in zip(spans, extras)])
    spread = w("Pad", x, pads=(0, 0, 1, 1), axes=(1, 2))
    for axis, stride, span, (before, _) in zip((1, 2), strides, spans, pads):
        size, count, taps = (w.sizes(name)[axis] for name in (x, node.outputs[0], weight))
        places = np.arange(1 - span, count) + before
        cells = np.where((places % stride == 0) & (places >= 0) & (places < size * stride), places // stride, size)
        spread = w("Gather", spread, w.ints(cells), axis=axis)
        weight = w("Gather", weight, w.ints(range(taps)[::-1]), axis=axis)
    kept = {key: attrs[key] for key in ("groups", "dilations", "layout", "filter_layout")}
    return w("Conv", spread, weight, *node.inputs[2:], **kept)


def _by_groups(w: Writing, node: Node) -> Values:
    """One convolution for each group.

    Lite 2.7's grouped one is wrong past the first example, and crashes in training. 2.0 cannot resize it.
    """
    (x, weight), groups = node.inputs[:2], node.attrs["groups"]
    # The filter stays whole here, under its name. `weights.stored_apart` stores the parts of a fixed one.
    rows, *others = w.sizes(weight)
    filters = [w.spare((rows // groups, *others)) for _ in range(groups)]
    w.emit("Split", [weight], filters, output_num=groups, size_splits=(rows // groups,) * groups)
    images = w.many("Split", groups, x, axis=3, count=groups)
    y = w("Concat", *(w.again(node, *inputs, groups=1)[0] for inputs in zip(images, filters)), axis=3)
    return w("BiasAdd", y, node.inputs[2]) if node.input(2) else y


@lowers("MatMul")
def _matmul(w: Writing, node: Node) -> Values:
    a, b = node.inputs[:2]
    columns = w.shape(node.outputs[0])[-1] if min(w.rank(a), w.rank(b)) > 1 else None
    if values := in_floats(w, node) or _without_bias(w, node, columns):
        return values
    if w.rank(a) == 1:
        return w("Squeeze", w.again(node, w("Unsqueeze", a, axes=(0,)), b)[0], axes=(-2 if w.rank(b) > 1 else -1,))
    if w.rank(b) == 1:
        return w("Squeeze", w.again(node, a, w("Unsqueeze", b, axes=(1,)))[0], axes=(-1,))
    return put(w, node)


@lowers("BiasAdd")
def _bias_add(w: Writing, node: Node) -> Values:
    return put(w, node.replace(inputs=(node.inputs[0], w.reshape(node.inputs[1], (w.count(node.inputs[1]),)))))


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
