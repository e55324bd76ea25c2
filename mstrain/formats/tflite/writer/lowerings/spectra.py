"""Fourier transforms."""

import numpy as np

from mstrain.formats.decompositions.builder import Unwritable, Values
from mstrain.formats.tflite.writer.builder import BuiltinBuilder
from mstrain.formats.tflite.writer.lowerings.registry import lowers
from mstrain.graph import Node, Ref
from mstrain.graph.windows import inverse
from mstrain.ops.signal import dft_matrix

_LONGEST_BY_PRODUCT = 2048


@lowers("STFT")
def _short_time_transform(builder: BuiltinBuilder, node: Node) -> Values:
    x, window, attrs = node.inputs[0], node.input(1), builder.fixed_attrs(node)
    x = builder("Unsqueeze", x, axes=(2,)) if builder.rank(x) == 2 else x
    length = attrs["length"] or (builder.count(window) if window else builder.sizes(x, [1])[0])
    limit = builder("Sub", builder.length(x, 1), length - 1)
    starts = builder.reshape(builder("Range", start=0, limit=Ref(limit), delta=attrs["step"]), (-1, 1))
    frames = builder("Gather", x, builder("Add", starts, builder.ints(range(length))), axis=1)
    frames = builder("Mul", frames, builder.reshape(window, (-1, 1))) if window else frames
    return builder("DFT", frames, onesided=attrs["onesided"])


@lowers("DFT")
def _transform(builder: BuiltinBuilder, node: Node) -> Values:
    """RFFT2D takes real signals whose length is a power of two. Any other transform is a product."""
    x, attrs, rank = node.inputs[0], builder.fixed_attrs(node), builder.rank(node.inputs[0])
    axis = attrs.pop("axis") % rank
    if axis != rank - 2:
        perm = (*(other for other in range(rank - 1) if other != axis), axis, rank - 1)
        return builder.transpose(builder.again(node, builder.transpose(x, perm), axis=-2)[0], inverse(perm))
    samples, parts = builder.sizes(x, [-2, -1])
    length = attrs["length"] or samples
    if parts == 1 and attrs["onesided"] and not attrs["inverse"] and length > 1 and length.bit_count() == 1:
        return _real_transform(builder, x, length)
    if max(length, samples) > _LONGEST_BY_PRODUCT:
        raise Unwritable(f"past {_LONGEST_BY_PRODUCT} samples, LiteRT has only one-sided transforms of powers of two")
    matrix = dft_matrix(samples, parts, **attrs)
    rows = builder.reshape(x, (-1, samples * parts))
    product = builder("MatMul", rows, builder.constant(matrix.reshape(len(matrix), -1), f"{builder.node_name}/basis"))
    return builder("Reshape", product, shape=Ref(builder.joined(builder.lengths(x, range(axis)), matrix.shape[1:])))


def _real_transform(builder: BuiltinBuilder, x: str, length: int) -> str:
    last = builder.rank(x) - 1
    row = builder.transpose(x, (*range(last - 1), last, last - 1))
    spectrum = builder.shaped(row, (*builder.types[row].shape[:-1], length // 2 + 1))
    builder.wide_dtypes[spectrum] = np.dtype(np.complex64)
    builder.emit("RFFT2D", [row, builder.ints([1, length])], [spectrum])
    parts = builder("Concat", *(builder.step(op, spectrum, spectrum) for op in ("REAL", "IMAG")), axis=last - 1)
    return builder.transpose(parts, (*range(last - 1), last, last - 1))
