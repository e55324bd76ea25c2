"""The logits behind an output that holds probabilities, in the output's shape.

    Resize(Sigmoid(z), nearest)  ->  Resize(z, nearest)

A loss that takes them keeps its gradient where probabilities saturate, or where a quantiser rounds them to 0.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mstrain.graph import Builder, Graph, Node
from mstrain.graph.enums import Reduction
from mstrain.graph.windows import Ints
from mstrain.ops import OPS
from mstrain.ops.registry import value_inputs
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.outputs import SIGMOID, SOFTMAX, OutputMeaning, Scale, find_meaning
from mstrain.passes.analysis.outputs.ranges import ROUNDS, Ranges, clip_bounds, picks
from mstrain.passes.analysis.outputs.spellings import OutputActivation, output_activation, summed_axes

_SMALLEST = np.float32(1e-37)


class LogitWriter:
    """Adds to `builder` the forms of an output of `graph` that losses take.

    Args:
        from_output: Start from the output itself. A stored training step predicts whatever its loss reads.
    """

    def __init__(
        self, builder: Builder, graph: Graph, output: str, meaning: OutputMeaning, *, from_output: bool = False
    ) -> None:
        self._builder, self._output, self._meaning, self._from_output = builder, output, meaning, from_output
        self._activations: dict[str, OutputActivation] = {}
        self._steps: list[Node] = []
        self._reached: set[str] = set()
        if meaning.scale == Scale.LOGITS:
            return
        self._context = GraphContext(graph)
        self._ranges = Ranges(self._context, output)
        for node in self._ranges.nodes:
            if activation := output_activation(self._context, node):
                self._activations[node.output(0)] = activation
            elif self._reached.isdisjoint(node.inputs):
                continue
            else:
                self._steps.append(node)
            self._reached.update(node.outputs)

    def class_scores(self, shape: Ints, class_axis: int) -> tuple[str, bool]:
        """Scores whose softmax along `class_axis` gives the classes' probabilities, or else logarithms of those.

        Returns:
            Their name, and whether they are the logarithms, which a loss must not normalise again.
        """
        if self._meaning.scale == Scale.LOGITS:
            return self._output, False
        if self._meaning.activation == SIGMOID and self._activations:
            if len(self._activations) == 1 and self._only_picks():
                return self.binary_logits(), False
            # Each gets its share of their sum, which is exact for `[1 - p, p]`.
            return self._logarithms(), False
        if not self._only_picks():
            return self._logarithms(), True
        if self._from_output:
            return self._logarithms(), not self._keeps_rows_whole(shape, class_axis)
        if self._keeps_rows_whole(shape, class_axis):
            return self._replayed(self._logits, picked=True), False
        return self._replayed(lambda found: self._along("LogSoftmax", found), picked=True), True

    def binary_logits(self) -> str:
        """The value whose sigmoid is each element's probability."""
        if self._meaning.scale == Scale.LOGITS:
            return self._output
        if self._only_picks() and not self._from_output:
            return self._replayed(self._log_odds, picked=True)
        if self._only_averages() and not self._from_output:
            # Near 1, float32 has lost what the complement of a probability needs.
            complement = self._replayed(lambda found: self._sigmoid(self._add("Neg", self._logits(found))))
        else:
            complement = self._add("Sub", self._builder.constant(np.float32(1)), self.probabilities(SIGMOID, -1))
        return self._add("Sub", self._logarithms(), self._log(complement))

    def probabilities(self, activation: str, class_axis: int) -> str:
        """The output as probabilities, without its rounding. Logits get `activation`."""
        value = self._unrounded()
        if self._meaning.scale == Scale.LOGITS:
            return self._add("Softmax", value, axis=class_axis) if activation == SOFTMAX else self._sigmoid(value)
        return self._add("Exp", value) if self._meaning.scale == Scale.LOG_PROBABILITIES else value

    def _add(self, op: str, *inputs: str, **attrs: Any) -> str:
        return self._builder.add(op, *inputs, name="loss", **attrs)

    def _sigmoid(self, name: str) -> str:
        return self._add("Activation", name, kind=SIGMOID)

    def _log(self, name: str) -> str:
        return self._add("Log", self._add("Maximum", name, self._builder.constant(_SMALLEST)))

    def _logarithms(self) -> str:
        value = self._unrounded()
        return value if self._meaning.scale == Scale.LOG_PROBABILITIES else self._log(value)

    def _logits(self, activation: OutputActivation) -> str:
        return activation.logits if activation.factor == 1 else self._add("Neg", activation.logits)

    def _along(self, op: str, activation: OutputActivation) -> str:
        return self._add(op, self._logits(activation), axis=self._axes(activation)[0])

    def _log_odds(self, activation: OutputActivation) -> str:
        return self._along("LogOdds", activation) if activation.kind == SOFTMAX else self._logits(activation)

    def _axes(self, activation: OutputActivation) -> tuple[int, ...]:
        return summed_axes(self._context, activation.over) if activation.over else ()

    def _changes_nothing(self, node: Node) -> bool:
        """Whether a step only rounds probabilities, or clips them to bounds that they never pass."""
        if node.op not in ("Clip", "Maximum", "Minimum"):
            return node.op in ROUNDS
        varying = [name for name in node.inputs if name in self._context.data]
        bounds = [name for name in node.inputs if name and name not in varying]
        if len(varying) != 1 or None in map(self._context.number, bounds):
            return False
        found, (low, high) = self._ranges[varying[0]], clip_bounds(self._context, node)
        return not found.logarithm and low <= found.low and high >= found.high

    def _moves_only_probabilities(self, node: Node) -> bool:
        fills = node.op == "Pad" and node.attrs.get("mode", "constant") == "constant"
        return not fills and self._reached.issuperset(value_inputs(node))

    def _only_picks(self) -> bool:
        """Whether each element of the output is one element of an activation, so that its logit may stand in for it."""

        def commutes(node: Node) -> bool:
            if self._changes_nothing(node) or node.op in ("Log", "Exp"):
                return True
            extreme = node.op in ("MaxPool", "Maximum", "Minimum") or _reduces(node, Reduction.MAX, Reduction.MIN)
            return (picks(node) or extreme) and self._moves_only_probabilities(node)

        found = self._activations.values()
        return (
            self._output in self._reached
            and self._ranges[self._output].is_unit
            and all(each.kind == self._meaning.activation for each in found)
            and all(each.kind == SIGMOID or len(self._axes(each)) == 1 for each in found)
            and all(map(commutes, self._steps))
        )

    def _keeps_rows_whole(self, shape: Ints, class_axis: int) -> bool:
        """Whether the output is one softmax, at most rearranged, that has ended up along `class_axis`."""
        for node in self._steps:
            if not (OPS[node.op].rearranges or self._changes_nothing(node) or node.op in ("Log", "Exp")):
                return False
        axes = find_meaning(self._context, self._output).class_axes or ()
        return [axis % len(shape) for axis in axes] == [class_axis]

    def _only_averages(self) -> bool:
        """Whether the output is a weighted mean of sigmoids, so that its complement is the same mean of theirs."""

        def is_linear(node: Node) -> bool:
            if node.op in ("Mul", "Div"):
                return self._context.number(node.input(1)) is not None or (
                    node.op == "Mul" and self._context.number(node.input(0)) is not None
                )
            sums = node.op in ("Add", "AddN", "Resize") or _reduces(node, Reduction.MEAN, Reduction.SUM)
            return self._changes_nothing(node) or ((picks(node) or sums) and self._moves_only_probabilities(node))

        found = self._ranges[self._output]
        return (
            self._output in self._reached
            and np.allclose(found[:2], (0, 1), rtol=0, atol=1e-6)
            and all(each.kind == SIGMOID and not each.logarithm for each in self._activations.values())
            and all(map(is_linear, self._steps))
        )

    def _unrounded(self) -> str:
        if self._from_output:
            return self._add("Prediction", self._output)
        return self._replayed(None) if any(node.op in ROUNDS for node in self._steps) else self._output

    def _replayed(self, start: Callable[[OutputActivation], str] | None, *, picked: bool = False) -> str:
        """Take the steps from the activations to the output again, from what `start` gives for each activation.

        With `picked` that is on a scale of its own, which a Log or an Exp must not change.
        """
        names = {name: start(activation) for name, activation in self._activations.items()} if start else {}
        for node in self._steps:
            if self._changes_nothing(node) or (picked and node.op in ("Log", "Exp")):
                source = next(name for name in node.inputs if name in self._reached)
                names[node.output(0)] = names.get(source, source)
            else:
                names |= {name: self._builder.fresh(f"loss/{name}") for name in node.outputs if name}
                # A Where's condition still reads the probabilities.
                inputs = (names.get(name, name) if name in value_inputs(node) else name for name in node.inputs)
                self._builder.append(node.renamed(names).replace(inputs=tuple(inputs)))
        return names.get(self._output, self._output)


def _reduces(node: Node, *kinds: Reduction) -> bool:
    return node.op == "Reduce" and node.attrs["kind"] in kinds
