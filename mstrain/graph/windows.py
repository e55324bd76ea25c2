"""The geometry of sliding windows, and the orders of image and filter axes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from mstrain import checks
from mstrain.graph.enums import FilterLayout, Layout, Padding, Rounding
from mstrain.graph.symbolic import Constraints, Dim, Dims, ceil_div, is_static, maximum, minimum

T = TypeVar("T")
Ints = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]


class Geometry(NamedTuple):
    """A window's path over each space axis, with everything explicit.

    Attributes:
        pads: Cells before and after the input.
        overhang: Cells beyond the pads that a pool's last window covers when its count is rounded up.
    """

    window: Ints
    strides: Ints
    dilations: Ints
    pads: Pads
    overhang: Ints
    out_sizes: Ints

    @property
    def reach(self) -> Pads:
        """The pads together with the overhang."""
        return tuple((before, after + extra) for (before, after), extra in zip(self.pads, self.overhang))


def geometry(
    sizes: Sequence[int],
    window: Sequence[int],
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
    rounding: str = Rounding.FLOOR,
) -> Geometry:
    """Resolve the attributes of a convolution or pool against the input's space `sizes`."""
    rank = len(sizes)
    strides, dilations, spans = _steps_and_spans(rank, window, strides, dilations)
    if isinstance(pads, str):
        mode = checks.member("pads", pads, Padding)
        pads = tuple(_automatic_pads(mode, *axis) for axis in zip(sizes, spans, strides))
    if len(pads) != rank:
        raise ValueError(f"pads: expected {rank} pairs, got {pads}")
    rounding = checks.member("rounding", rounding, Rounding)
    overhang, out_sizes = [], []
    for size, span, stride, (before, after) in zip(sizes, spans, strides, pads):
        slack = size + before + after - span
        count = _window_count(size, span, stride, (before, after), rounding)
        if count < 1:
            raise ValueError(f"a window of {tuple(spans)} does not fit in an input of {tuple(sizes)} with pads {pads}")
        out_sizes.append(count)
        overhang.append(max(0, (count - 1) * stride - slack))
    return Geometry(tuple(window), strides, dilations, pads, tuple(overhang), tuple(out_sizes))


def window_counts(
    constraints: Constraints,
    sizes: Sequence[Dim],
    window: Sequence[Any],
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
    rounding: str = Rounding.FLOOR,
) -> Dims:
    """The `out_sizes` of `geometry`, for sizes that may be dynamic."""
    if not is_static(*window):
        return tuple(constraints.unknown() for _ in sizes)
    strides, _, spans = _steps_and_spans(len(sizes), window, strides, dilations)
    if pads == Padding.VALID:
        pads = ((0, 0),) * len(sizes)
    if isinstance(pads, str):
        if rounding == Rounding.CEIL_ALL:
            return tuple(constraints.unknown() for _ in sizes)
        return tuple(map(ceil_div, sizes, strides))
    counts = tuple(_window_count(*axis, rounding) for axis in zip(sizes, spans, strides, pads, strict=True))
    for count in counts:
        constraints.require_at_least(count, 1, "a count of windows")
    return counts


def _steps_and_spans(rank: int, window: Sequence[int], strides: Ints, dilations: Ints) -> tuple[Ints, Ints, Ints]:
    """The strides and dilations spelt out, and the cells that the window stretches over."""
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    for name, values in (("window", window), ("strides", strides), ("dilations", dilations)):
        if len(values) != rank or min(values, default=0) < 1:
            raise ValueError(f"{name}: expected {rank} positive numbers, got {tuple(values)}")
    return strides, dilations, tuple((extent - 1) * dilation + 1 for extent, dilation in zip(window, dilations))


def _window_count(size: Any, span: int, stride: int, pads: tuple[int, int], rounding: str) -> Any:
    slack = size + sum(pads) - span
    if rounding == Rounding.FLOOR:
        return slack // stride + 1
    count = ceil_div(slack, stride) + 1
    if rounding == Rounding.CEIL_ALL or pads[1] + stride <= span:
        return count
    # The last window is dropped if it starts in the padding.
    return maximum(count - 1, minimum(count, ceil_div(size + pads[0], stride)))


def _automatic_pads(mode: Padding, size: int, span: int, stride: int) -> tuple[int, int]:
    total = 0 if mode == Padding.VALID else max(0, (size - 1) // stride * stride + span - size)
    before = total - total // 2 if mode == Padding.SAME_LOWER else total // 2
    return before, total - before


def permuted(values: Sequence[T], order: Iterable[int]) -> tuple[T, ...]:
    return tuple(values[axis] for axis in order)


def inverse(perm: Sequence[int]) -> Ints:
    """The permutation that undoes `perm`."""
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def image_perm(rank: int, source: str, target: str) -> Ints:
    """The transpose that takes an image from one `Layout` to another."""
    if rank < 3 or checks.member("layout", source, Layout) == checks.member("layout", target, Layout):
        return tuple(range(rank))
    to_last = (0, *range(2, rank), 1)
    return to_last if target == Layout.CHANNELS_LAST else inverse(to_last)


def filter_perm(rank: int, source: str, target: str) -> Ints:
    """The transpose that takes a filter from one `FilterLayout` to another."""

    def axes(layout: str) -> list[object]:
        letters = checks.member("filter_layout", layout, FilterLayout)
        return [axis for letter in letters for axis in (range(rank - 2) if letter == "s" else [letter])]

    return tuple(axes(source).index(axis) for axis in axes(target))
