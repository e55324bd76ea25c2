"""The two gradients of a convolution become one call, which can take both from one pass over their operands."""

from dataclasses import replace

from mstrain.ops.kernel_ops.calls import KernelCall
from mstrain.passes.fusion.builder import FusionBuilder

_PAIR = ("KernelConvInputGrad", "KernelConvWeightGrad")


def join_gradients(builder: FusionBuilder) -> None:
    """Join each input gradient with the filter gradient that has the same incoming gradient and shapes."""
    waiting: dict[tuple, KernelCall] = {}
    for item in list(builder.items):
        if not (isinstance(item, KernelCall) and item.op in _PAIR):
            continue
        options = dict(item.options)
        sizes = options.pop("sizes") if item.op == _PAIR[0] else item.shapes[1][1:-1]
        channels = item.channels if item.op == _PAIR[0] else item.shapes[1][-1]
        key = (item.sources[0], item.shapes[0], sizes, channels, *options.values())
        other = waiting.pop(key, None)
        if other is None or other.op == item.op:
            waiting[key] = item
            continue
        inner, outer = (item, other) if item.op == _PAIR[0] else (other, item)
        joined = replace(
            inner,
            op="KernelConvGrads",
            sources=(*outer.sources, inner.sources[1]),
            shapes=(*outer.shapes, inner.shapes[1]),
            outputs=(*outer.outputs, *inner.outputs),
            options=outer.options,
        )
        builder.combine(builder.items.index(other), builder.items.index(item), joined)
