"""Convolution over one to three space axes and its gradients, each through the routine that suits its shape."""

from collections.abc import Sequence

from mstrain.graph import Quantized
from mstrain.graph.windows import Geometry
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.operators import matmul
from mstrain.kernels.operators.dequantize import dequantize
from mstrain.kernels.parts.axes import Axes, axes_of
from mstrain.kernels.parts.chain import Chain, SourceReader
from mstrain.kernels.parts.decoding import Weight
from mstrain.kernels.parts.levels import level_words
from mstrain.kernels.parts.lines import windows_of
from mstrain.kernels.parts.patches import ImageWindows
from mstrain.kernels.parts.weights import PackedWeight, Weights, declare_right
from mstrain.kernels.products import depthwise, narrow
from mstrain.kernels.products.direct import Product
from mstrain.kernels.products.weight_gradient import WeightGradient
from mstrain.kernels.products.winograd.blocks import Blocks, choose_block
from mstrain.kernels.products.winograd.filter_gradient import WinogradFilterGradient
from mstrain.kernels.products.winograd.product import WinogradProduct
from mstrain.kernels.steps import STORE, Source, Step
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor


def _is_dense(axes: Axes, groups: int) -> bool:
    return groups == 1 and all(axis.is_pointwise for axis in axes)


def _is_depthwise(filter_shape: Sequence[int], groups: int) -> bool:
    return filter_shape[-2] == 1 and filter_shape[-1] == groups > 1


def _readable(target: Target, w: Weight | PackedWeight, groups: int, columns: int) -> Weight | PackedWeight:
    """Grouped and narrow products cannot decode a filter as they pack it. Theirs are small."""
    if isinstance(w, Quantized) and (groups > 1 or 2 * columns <= target.width):
        return dequantize(target, w)[0]
    return w


def _windows(k: Kernel, images: Source, axes: Axes) -> ImageWindows:
    shape = (images.shape[0], *(axis.size for axis in axes), images.shape[-1])
    return windows_of(k.target, SourceReader(k, images, shape), axes)


def _block_for(target: Target, left: ImageWindows, right: Weights, largest: int) -> int:
    if right.groups > 1:
        return 0
    in_integers = level_words(target, right) is not None
    packed = right.is_packed and not in_integers  # levels are never kept as floats
    sizes = left.reader.shape[0], left.axes, right.depth, right.columns
    return choose_block(target, *sizes, largest, packed=packed, in_integers=in_integers)


def _add_product(k: Kernel, left: ImageWindows, right: Weights, result: Chain, largest_block: int) -> None:
    if (neighbours := narrow.choose_neighbours(k.target.width, left.x, right)) > 1:
        narrow.add_phases(k, left, right, result, neighbours)
    elif block := _block_for(k.target, left, right, largest_block):
        WinogradProduct(k, Blocks(k, left.reader, left.axes, block), right, result).add_phases()
    else:
        Product(k, left, right, result, right.depth).add_phases()


def convolve(
    target: Target,
    x: Source,
    w: Weight | PackedWeight,
    path: Geometry,
    groups: int = 1,
    steps: Sequence[Step] = STORE,
    largest_block: int = 4,
) -> list[Tensor]:
    """Return the results of `steps` on the convolution of `x` [N, *space, I] with `w` [*window, I / groups, O].

    `largest_block` limits Winograd's blocks: with 2 they round no more than the direct method.
    """
    axes, (depth, outputs) = axes_of(x.shape[1:-1], path), w.shape[-2:]
    if _is_dense(axes, groups):
        return matmul.matmul(target, x, w, steps)
    w = _readable(target, w, groups, outputs)
    k = Kernel("convolve", target)
    left, result = _windows(k, x, axes), Chain(k, steps, (x.shape[0], *path.out_sizes, outputs))
    if _is_depthwise(w.shape, groups):
        depthwise.add_phases(k, left, k.read(w.tensor if isinstance(w, PackedWeight) else w), result)
    else:
        columns = outputs // groups
        right = Weights(declare_right(k, w), groups, left.taps, depth, columns, columns, depth * outputs, outputs, 1)
        _add_product(k, left, right, result, largest_block)
    return k.run()


def input_gradient(
    target: Target,
    dy: Source,
    w: Weight | PackedWeight,
    sizes: tuple[int, ...],
    path: Geometry,
    groups: int = 1,
    steps: Sequence[Step] = STORE,
) -> list[Tensor]:
    """Return the results of `steps` on the gradient of an input whose space axes have `sizes`."""
    axes, (columns, outputs) = axes_of(sizes, path, transposed=True), w.shape[-2:]
    if _is_dense(axes, groups):
        return matmul.matmul(target, dy, w, steps, transpose_b=True)
    w = _readable(target, w, groups, columns)
    k = Kernel("input_gradient", target)
    left, result = _windows(k, dy, axes), Chain(k, steps, (dy.shape[0], *sizes, columns * groups))
    if _is_depthwise(w.shape, groups):
        depthwise.add_phases(k, left, k.read(w.tensor if isinstance(w, PackedWeight) else w), result)
    else:
        depth = outputs // groups
        right = Weights(declare_right(k, w), groups, left.taps, depth, columns, depth, columns * outputs, 1, outputs)
        _add_product(k, left, right, result, 4)
    return k.run()


def filter_gradient(target: Target, dy: Source, x: Source, path: Geometry, groups: int = 1) -> list[Tensor]:
    """Return the gradient of the filter."""
    axes, shape = axes_of(x.shape[1:-1], path), (*path.window, x.shape[-1] // groups, dy.shape[-1])
    if _is_dense(axes, groups):
        return matmul.matrix_gradient(target, x, dy, shape)
    k = Kernel("filter_gradient", target)
    if _is_depthwise(shape, groups):
        depthwise.add_phases(k, _windows(k, x, axes), partner=(SourceReader(k, dy), k.output(shape)))
    elif groups == 1 and (block := choose_block(target, x.shape[0], axes, *shape[-2:])):
        blocks = Blocks(k, _windows(k, x, axes).reader, axes, block)
        WinogradFilterGradient(k, blocks, SourceReader(k, dy), k.output(shape)).add_phases()
    else:
        WeightGradient(k, _windows(k, x, axes), SourceReader(k, dy), k.output(shape), groups).add_phases()
    return k.run()


def gradients(
    target: Target, dy: Source, x: Source, w: Tensor, path: Geometry, groups: int = 1, steps: Sequence[Step] = STORE
) -> list[Tensor]:
    """Return the gradient of the filter, then the results of `steps` on the gradient of the input.

    Pointwise and depthwise convolutions are bound by memory, so they take both from one pass.
    """
    sizes = x.shape[1:-1]
    axes = axes_of(sizes, path, transposed=True)
    if _is_dense(axes, groups):
        return matmul.dense_gradients(target, dy, x, w, steps)
    if not _is_depthwise(w.shape, groups):
        return filter_gradient(target, dy, x, path, groups) + input_gradient(target, dy, w, sizes, path, groups, steps)
    k = Kernel("depthwise_gradients", target)
    partner = (SourceReader(k, x), k.output(w.shape))
    depthwise.add_phases(k, _windows(k, dy, axes), k.read(w), Chain(k, steps, x.shape), partner)
    return k.run()
