"""Gradients that are spelled as ops, because a kernel serves those ops or Lite has them.

A rule gives the gradient of each input by position, or None to leave the node to `jax.vjp`. Unwanted ones are pruned.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mstrain.graph import Node
from mstrain.graph.enums import FilterLayout, Layout, Padding, Reduction
from mstrain.graph.windows import Ints, filter_perm, image_perm, inverse
from mstrain.ops import OPS, attributes
from mstrain.ops.gradients import GRADIENT_FROM_OUTPUT
from mstrain.ops.shapes import as_ints
from mstrain.passes.rewriter import Rewriter

Gradients = dict[int, str] | None


@dataclass
class Backward:
    """One forward node, the gradients of its outputs, and the positions of the inputs that need one."""

    builder: Rewriter
    node: Node
    incoming: tuple[str, ...]
    wanted: Ints

    @property
    def dy(self) -> str:
        return self.incoming[0]

    @property
    def name(self) -> str:
        return f"{self.node.name or self.node.output(0)}/gradient"

    def shape(self, position: int) -> Ints:
        return self.builder.types[self.node.inputs[position]].shape

    def add(self, op: str, *inputs: str, **attrs: Any) -> str:
        return self.builder.add(op, *inputs, name=self.name, **attrs)

    def only(self, *keys: str) -> dict[str, Any]:
        return {key: self.node.attrs[key] for key in keys if key in self.node.attrs}

    def each(self, *gradients: Callable[[], str]) -> dict[int, str]:
        """Build the gradients that are wanted, given a way to build each."""
        return {position: gradients[position]() for position in self.wanted}

    def space(self, position: int) -> Ints:
        """The sizes of the space axes of an image input."""
        shape = self.shape(position)
        return tuple(
            shape[axis] for axis in image_perm(len(shape), attributes(self.node)["layout"], Layout.CHANNELS_LAST)
        )[1:-1]

    def unbroadcast(self, gradient: str, position: int) -> str:
        """Sum `gradient` over the axes along which the input at `position` was broadcast."""
        have, want = self.builder.types[gradient].shape, self.shape(position)
        padded = (1,) * (len(have) - len(want)) + want
        axes = tuple(axis for axis, size in enumerate(have) if size != padded[axis])
        if axes and math.prod(want) == padded[-1] == have[-1]:
            gradient = self.add("BiasGrad", gradient)
        elif axes:
            gradient = self.add("Reduce", gradient, kind=Reduction.SUM, axes=axes)
        return self.builder.reshape(gradient, want)

    def channel_sums(self, position: int) -> str:
        return self.builder.reshape(self.add("BiasGrad", self.dy, **self.only("layout")), self.shape(position))


RULES: dict[str, Callable[[Backward], Gradients]] = {}


def _rule(*ops: str) -> Callable[[Callable[[Backward], Gradients]], Callable[[Backward], Gradients]]:
    def register(function: Callable[[Backward], Gradients]) -> Callable[[Backward], Gradients]:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


@_rule("Identity", "Dropout", "Cast", *(name for name, definition in OPS.items() if definition.reshapes))
def _same_elements(b: Backward) -> Gradients:
    return {0: b.builder.reshape(b.dy, b.shape(0))}


@_rule("StopGradient")
def _nothing(b: Backward) -> Gradients:
    return {}


@_rule("Transpose")
def _transpose(b: Backward) -> Gradients:
    rank = len(b.shape(0))
    perm = b.node.attrs.get("perm") or range(rank)[::-1]
    return {0: b.add("Transpose", b.dy, perm=inverse([axis % rank for axis in perm]))}


@_rule("Add", "AddN")
def _add(b: Backward) -> Gradients:
    return {position: b.unbroadcast(b.dy, position) for position in b.wanted}


@_rule("Sub")
def _subtract(b: Backward) -> Gradients:
    return b.each(lambda: b.unbroadcast(b.dy, 0), lambda: b.add("Neg", b.unbroadcast(b.dy, 1)))


@_rule("Mul")
def _multiply(b: Backward) -> Gradients:
    return {position: b.unbroadcast(b.add("Mul", b.dy, b.node.inputs[1 - position]), position) for position in b.wanted}


@_rule("Div")
def _divide(b: Backward) -> Gradients:
    quotient = b.add("Div", b.dy, b.node.inputs[1])
    return b.each(
        lambda: b.unbroadcast(quotient, 0),
        lambda: b.add("Neg", b.unbroadcast(b.add("Mul", quotient, b.node.outputs[0]), 1)),
    )


@_rule("Concat")
def _concat(b: Backward) -> Gradients:
    axis, count = b.node.attrs["axis"], len(b.node.inputs)
    sizes = tuple(b.shape(position)[axis] for position in range(count))
    return dict(enumerate(b.builder.add_many("Split", count, b.dy, name=b.name, axis=axis, sizes=sizes)))


@_rule("Reduce")
def _reduce(b: Backward) -> Gradients:
    kind, shape = b.node.attrs["kind"], b.shape(0)
    if kind not in (Reduction.SUM, Reduction.MEAN) or not shape:
        return None
    axes = {axis % len(shape) for axis in as_ints(b.node.attrs.get("axes", ())) or range(len(shape))}
    gradient = b.builder.reshape(b.dy, [1 if axis in axes else size for axis, size in enumerate(shape)])
    if kind == Reduction.MEAN:
        gradient = b.add("Mul", gradient, b.builder.constant(np.float32(1 / math.prod(shape[axis] for axis in axes))))
    return {0: b.add("Expand", gradient, shape=shape)}


@_rule("Gather")
def _gather(b: Backward) -> Gradients:
    if b.node.attrs.get("axis", 0) != 0:
        return None
    return {0: b.add("SegmentSum", b.dy, b.node.inputs[1], count=b.shape(0)[0])}


@_rule("Activation")
def _activation(b: Backward) -> Gradients:
    value = b.node.outputs[0] if b.node.attrs["kind"] in GRADIENT_FROM_OUTPUT else b.node.inputs[0]
    return {0: b.add("ActivationGrad", b.dy, value, **b.node.attrs)}


@_rule("Softmax")
def _softmax(b: Backward) -> Gradients:
    return {0: b.add("SoftmaxGrad", b.dy, b.node.outputs[0], **b.node.attrs)}


@_rule("DropoutTraining")
def _dropout(b: Backward) -> Gradients:
    return {0: b.add("DropoutGrad", b.dy, b.node.outputs[1], **b.only("rate"))}


@_rule("BiasAdd")
def _bias_add(b: Backward) -> Gradients:
    return b.each(lambda: b.dy, lambda: b.channel_sums(1))


@_rule("MatMul")
def _matmul(b: Backward) -> Gradients:
    (left, right), attrs = b.node.inputs[:2], attributes(b.node)
    flip_left, flip_right = attrs["transpose_a"], attrs["transpose_b"]
    left_shape, right_shape = b.shape(0), b.shape(1)
    if min(len(left_shape), len(right_shape)) < 2:
        return None

    def product(first: str, flip_first: bool, second: str, flip_second: bool) -> str:
        return b.add("MatMul", first, second, transpose_a=flip_first, transpose_b=flip_second)

    def as_rows(name: str) -> str:
        *leading, width = b.builder.types[name].shape
        return b.builder.reshape(name, (math.prod(leading), width))

    def left_gradient() -> str:
        if flip_left:
            return b.unbroadcast(product(right, flip_right, b.dy, True), 0)
        return b.unbroadcast(product(b.dy, False, right, not flip_right), 0)

    def right_gradient() -> str:
        # A matrix that every batch shares gets one product over all their rows.
        x, dy = (as_rows(left), as_rows(b.dy)) if len(right_shape) == 2 and not flip_left else (left, b.dy)
        return b.unbroadcast(product(dy, True, x, flip_left) if flip_right else product(x, not flip_left, dy, False), 1)

    return b.each(left_gradient, right_gradient, lambda: b.unbroadcast(b.dy, 2))


@_rule("Conv")
def _convolution(b: Backward) -> Gradients:
    (x, w), attrs = b.node.inputs[:2], b.node.attrs
    to_space_first = filter_perm(len(b.shape(1)), attributes(b.node)["filter_layout"], FilterLayout.SIO)
    window = tuple(b.shape(1)[axis] for axis in to_space_first[:-2])
    return b.each(
        lambda: b.add("ConvInputGrad", b.dy, w, sizes=b.space(0), **attrs),
        lambda: b.add("ConvWeightGrad", b.dy, x, window=window, **attrs),
        lambda: b.channel_sums(2),
    )


@_rule("ConvTranspose")
def _transposed_convolution(b: Backward) -> Gradients:
    (x, w), attrs = b.node.inputs[:2], dict(attributes(b.node))
    extras, rank = attrs.pop("output_pads"), len(b.space(0))
    if isinstance(attrs["pads"], str) and attrs["pads"] != Padding.VALID:
        return None
    if any(extra >= stride for extra, stride in zip(extras, attrs["strides"] or (1,) * rank)):
        return None
    window = tuple(b.shape(1)[axis] for axis in filter_perm(rank + 2, attrs["filter_layout"], FilterLayout.SIO)[:-2])
    return b.each(
        lambda: b.add("Conv", b.dy, w, **attrs),
        lambda: b.add("ConvWeightGrad", x, b.dy, window=window, **attrs),
        lambda: b.channel_sums(2),
    )


@_rule("MaxPool")
def _max_pool(b: Backward) -> Gradients:
    return {0: b.add("MaxPoolGrad", b.dy, b.node.inputs[0], **b.node.attrs)}


@_rule("AvgPool")
def _avg_pool(b: Backward) -> Gradients:
    return {0: b.add("AvgPoolGrad", b.dy, sizes=b.space(0), **b.node.attrs)}


@_rule("BatchNorm", "BatchNormTraining")
def _batch_norm(b: Backward) -> Gradients:
    training = b.node.op == "BatchNormTraining"
    if not b.node.inputs[1] or max(b.wanted) > 2:
        return None
    moments = b.node.outputs[1:3] if training else b.node.inputs[3:5]
    inputs, attrs = (b.dy, *b.node.inputs[:2], *moments), b.only("epsilon", "layout")
    return dict(enumerate(b.builder.add_many("BatchNormGrad", 3, *inputs, name=b.name, training=training, **attrs)))


@_rule("LayerNorm")
def _layer_norm(b: Backward) -> Gradients:
    x, scale, offset = (b.node.input(position) for position in range(3))
    if not scale or not b.node.output(2) or b.shape(1) != b.shape(0)[-len(b.shape(1)) :]:
        return None
    if offset and b.shape(2) != b.shape(1):
        return None
    inputs = (b.dy, x, scale, *b.node.outputs[1:])
    return dict(enumerate(b.builder.add_many("LayerNormGrad", 3, *inputs, name=b.name, **b.node.attrs)))
