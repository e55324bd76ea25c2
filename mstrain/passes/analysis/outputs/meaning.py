"""What an output holds, and where its classes lie."""

from enum import StrEnum
from typing import NamedTuple

from mstrain import checks
from mstrain.graph.windows import Ints
from mstrain.passes.analysis.channels import find_channels, whole_axes
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.outputs.ranges import Ranges, softmax_channels
from mstrain.passes.analysis.outputs.spellings import output_activation, summed_axes
from mstrain.passes.analysis.outputs.stated import LINEAR, SOFTMAX, StatedOutput


class Scale(StrEnum):
    LOGITS = "logits"
    """Or any other scores without an output activation."""
    LOG_PROBABILITIES = "log-probabilities"
    PROBABILITIES = "probabilities"


class OutputMeaning(NamedTuple):
    """How to read an output.

    Attributes:
        scale: None if the graph leaves it open.
        activation: "softmax" or "sigmoid", unless it holds logits.
        class_axes: Those that may hold the classes; None if any may. It is empty if each element is a score of its own.
    """

    scale: Scale | None = Scale.LOGITS
    activation: str | None = None
    class_axes: Ints | None = (-1,)

    def __str__(self) -> str:
        scale = self.scale or "logits or probabilities"
        origin = f" of a {self.activation}" if self.activation else ""
        axes = " or ".join(map(str, self.class_axes or ()))
        return f"{scale}{origin}" + (f", classes on axis {axes}" if axes else "")

    def require_scale(self, place: str) -> Scale:
        if self.scale is None:
            raise ValueError(
                f"{place}: the model's last steps leave it open whether its output holds logits or probabilities. "
                "Say which by compiling with loss=mstrain.Loss(name, from_logits=True or False)."
            )
        return self.scale

    def class_axis(self, shape: Ints, labels: Ints | None = None, *, exclusive: bool = True) -> int | None:
        """The class axis of an output of `shape`, or None if it has a single score for each position.

        Args:
            labels: The labels' shape, which decides where several axes may hold the classes.
            exclusive: Each position has one class, so single scores are those of classes along some other axis.
        """
        rank, others = len(shape), range(1, len(shape))
        if rank < 2:
            return None
        if any(not -rank <= axis < rank for axis in self.class_axes or ()):
            raise ValueError(f"class_axis: expected an axis of the output {shape}, got {self.class_axes}")
        is_dense = labels is None or checks.same_but_for_ones(labels, shape)
        named = others if self.class_axes is None else [axis % rank for axis in self.class_axes]
        axes = [axis for axis in others if axis in named and shape[axis] > 1]
        if not axes and (exclusive or not is_dense):
            axes = [axis for axis in others if shape[axis] > 1]
        if len(axes) > 1 and labels is not None and not is_dense:
            fitting = [axis for axis in axes if checks.same_but_for_ones(labels, shape[:axis] + shape[axis + 1 :])]
            axes = fitting or axes[-1:]
        if len(axes) > 1:
            raise ValueError(
                f"the model's output {shape} may have its classes on any of the axes {axes}. "
                "Say which by compiling with loss=mstrain.Loss(name, class_axis=...)."
            )
        return axes[0] if axes else None


def find_meaning(context: GraphContext, output: str, stated: StatedOutput | None = None) -> OutputMeaning:
    """The meaning of `output`: as `stated`, and for the rest as the graph shows."""
    activation, class_axis = stated or StatedOutput()
    class_axes = _class_axes(context, output) if class_axis is None else (class_axis,)
    if activation == LINEAR:
        return OutputMeaning(Scale.LOGITS, None, class_axes)
    found = Ranges(context, output)[output]
    if found.activation and found.is_unit:
        scale = Scale.LOG_PROBABILITIES if found.logarithm else Scale.PROBABILITIES
        return OutputMeaning(scale, found.activation, class_axes)
    if activation:
        return OutputMeaning(Scale.PROBABILITIES, activation, class_axes)
    # Sums and multiples of a log-softmax are logits again.
    is_open = (found.activated and not (found.logarithm and found.activation == SOFTMAX)) or found.is_unit
    return OutputMeaning(None if is_open else Scale.LOGITS, None, class_axes)


def _class_axes(context: GraphContext, output: str) -> Ints | None:
    node = context.graph.producers.get(output)
    activation = node and output_activation(context, node)
    # This spares the usual classifier the analysis of sizes.
    if activation and activation.over and (axes := summed_axes(context, activation.over)):
        return axes
    return whole_axes(find_channels(context, output, defined=softmax_channels))
