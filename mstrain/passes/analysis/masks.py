"""Finding which tokens are padding, by what a graph does with its mask."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph import Builder, Node, Ref
from mstrain.graph.enums import Reduction
from mstrain.graph.symbolic import Dim, Dims, UndecidedError, exact_quotient, value_at
from mstrain.ops import OPS
from mstrain.ops.registry import value_inputs
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.outputs import SOFTMAX
from mstrain.passes.analysis.outputs.spellings import output_activation, summed_axes
from mstrain.passes.analysis.roles import dependents

_FLOAT = np.dtype(np.float32)
_SHUT_OUT = np.float32(-30)
"""A score that is lowered by this much gets no attention."""
_USUAL_NAME = "attention_mask"
_LONG = 2**16


class TokenMask(NamedTuple):
    """A node that shuts tokens out, with the position among its inputs of the value that says which.

    Attributes:
        node: An Add, Sub or Where on attention's scores, a Mul or Where on features, or a recurrent layer.
        token_axis: The axis of that value that runs along the tokens, counted from the end.
        heads: How many of its rows belong to each example.
    """

    node: Node
    position: int
    on_scores: bool = False
    token_axis: int = -1
    heads: int = 1

    @property
    def value(self) -> str:
        return self.node.inputs[self.position]

    def add_to(self, builder: Builder, context: GraphContext) -> str:
        """Add the nodes that give (examples, tokens) floats: 1 for a real token and 0 for padding."""
        node, rank, zero = self.node, len(context.shape(self.value)), builder.constant(np.float32(0))

        def add(op: str, *inputs: str, **attrs: Any) -> str:
            return builder.add(op, *inputs, name="mask", **attrs)

        if OPS[node.op].recurrent:
            count = add("Gather", add("Shape", node.input(0)), builder.constant(np.int32(0)))
            steps = add("Range", start=0, limit=Ref(count), delta=1)
            return add("Cast", add("Less", steps, add("Unsqueeze", self.value, axes=(1,))), dtype=_FLOAT)
        if node.op == "Where":
            is_real = self.value if node.inputs[1] in context.data else add("Not", self.value)
        elif self.on_scores:
            bias = add("Neg", self.value) if node.op == "Sub" else self.value
            is_real = add("Greater", bias, builder.constant(_SHUT_OUT))
        else:
            is_real = add("NotEqual", add("Cast", self.value, dtype=_FLOAT), zero)
        mask = add("Cast", is_real, dtype=_FLOAT)
        # A token is real if any head of any other token may attend to it.
        if others := tuple(axis for axis in range(1, rank) if axis != self.token_axis % rank):
            mask = add("Reduce", mask, kind=Reduction.MAX, axes=others)
        if self.heads > 1:
            mask = add("Slice", mask, starts=(0,), ends=(np.iinfo(np.int32).max,), axes=(0,), steps=(self.heads,))
        return mask


def named_mask(name: str) -> TokenMask:
    """A value of shape (examples, tokens) that is 0 at padding."""
    return TokenMask(Node("Identity", (name,), ()), 0)


def find_masks(context: GraphContext, name: str, token_axis: int, batch_axis: int = 0) -> tuple[list[TokenMask], bool]:
    """The masks of the tokens of `name`, which all apply together, and whether there is doubt about them.

    There is doubt if the graph masks only tokens of another count, or as many tokens by several different inputs.
    """
    graph, shape = context.graph, context.shape(name)
    before = graph.ancestors([name])
    nodes = [node for node in graph.nodes if node.output(0) in before]
    masks_others = False
    for find in (_on_attention, _on_recurrence, _on_features):
        groups = []
        for node in nodes:
            try:
                found = find(context, node, shape[batch_axis], shape[token_axis])
            except UndecidedError:
                continue
            if found is None:
                masks_others = True
            elif found:
                groups.append(found)
        if groups:
            sources = {inputs_of(context, *values) for values in {tuple(m.value for m in group) for group in groups}}
            return groups[0], len(sources) > 1
    if _USUAL_NAME in graph.input_names and len(usual := context.shape(_USUAL_NAME)) == 2:
        if _agree(usual[1], shape[token_axis]):
            return [named_mask(_USUAL_NAME)], False
        masks_others = True
    return [], masks_others


def all_masks(context: GraphContext) -> Iterator[TokenMask]:
    """The masks of tokens of any count, for a graph whose first input has the examples on axis 0."""
    graph = context.graph
    for find in (_on_attention, _on_recurrence, _on_features):
        for node in graph.nodes:
            with contextlib.suppress(UndecidedError):
                yield from find(context, node, context.shape(graph.input_names[0])[0], None) or ()
    if _USUAL_NAME in graph.input_names and len(context.shape(_USUAL_NAME)) == 2:
        yield named_mask(_USUAL_NAME)


def inputs_of(context: GraphContext, *values: str) -> frozenset[str]:
    """The inputs on whose contents any of `values` depends."""
    graph = context.graph
    return frozenset(name for name in graph.input_names if not dependents(graph, [name]).isdisjoint(values))


def _is_mask(context: GraphContext, name: str) -> bool:
    """A mask follows from the inputs without any weight."""
    return name in context.data and name not in context.learnt


def _agree(first: Dim, second: Dim | None) -> bool:
    """Whether two sizes are meant to be equal. A file may give the lengths of ids and mask different names.

    If they then differ for some input, the model refuses it, so no result rests on the example. None agrees with all.
    """
    if second is None:
        return True
    if first == second or isinstance(first, int) or isinstance(second, int):
        return first == second
    example: dict[str, int] = {factor: _LONG for factor in first.factors | second.factors if not factor.operands}
    return value_at(first, example) == value_at(second, example)


def _on_attention(context: GraphContext, node: Node, examples: Dim, tokens: Dim | None) -> list[TokenMask] | None:
    """The masks on the scores of a softmax. None if they are for another count of tokens."""
    activation = output_activation(context, node)
    if not activation or activation.kind != SOFTMAX or not activation.over:
        return []
    masks = list(_on_scores(context, activation.logits))
    if not masks:
        return []
    shape, axes = context.shape(activation.logits), summed_axes(context, activation.over)
    axis = axes[0] % len(shape) - len(shape) if len(axes) == 1 else -1
    found = []
    for mask in masks:
        own, scores = context.shape(mask.value), context.shape(mask.node.output(0))
        if len(own) < len(scores) or len(own) <= -axis or own[axis] == 1:
            continue
        if not _agree(scores[axis], tokens):
            return None
        heads = exact_quotient(own[0], examples)
        found.append(mask._replace(token_axis=axis, heads=heads if isinstance(heads, int) else 1))
    return found


def _on_scores(context: GraphContext, name: str) -> Iterator[TokenMask]:
    """What lowers the scores `name` since the product that made them."""
    pending, seen = [name], set()
    while pending:
        node = context.graph.producers.get(pending.pop())
        if not node or node in seen:
            continue
        if not (OPS[node.op].elementwise or OPS[node.op].reshapes or node.op == "FakeQuantize"):
            continue
        seen.add(node)
        operands = [operand for operand in value_inputs(node) if not _is_mask(context, operand)]
        pending += [operand for operand in operands if operand in context.data]
        if node.op == "Where" and _is_mask(context, node.input(0)):
            if sum(operand in context.data for operand in node.inputs[1:]) == 1:
                yield TokenMask(node, 0, on_scores=True)
        elif node.op in ("Add", "Sub"):
            positions = (0, 1) if node.op == "Add" else (1,)
            yield from (TokenMask(node, i, on_scores=True) for i in positions if _is_mask(context, node.inputs[i]))


def _on_recurrence(context: GraphContext, node: Node, examples: Dim, tokens: Dim | None) -> list[TokenMask] | None:
    if not OPS[node.op].recurrent or not _is_mask(context, node.input(4)):
        return []
    return [TokenMask(node, 4)] if _agree(context.shape(node.input(0))[0], tokens) else None


def _on_features(context: GraphContext, node: Node, examples: Dim, tokens: Dim | None) -> list[TokenMask]:
    """A flag for each token that sets its features to 0, as in a convolutional encoder."""
    if node.op == "Mul":
        pairs = [(0, node.inputs[1]), (1, node.inputs[0])]
    elif node.op == "Where":
        pairs = [(0, kept) for kept, fill in (node.inputs[1:], node.inputs[:0:-1]) if context.number(fill) == 0]
    else:
        return []
    for position, features in pairs:
        if _is_mask(context, node.inputs[position]) and features in context.data and features in context.learnt:
            own: Dims = context.shape(node.inputs[position])
            axes = [axis for axis in (-2, -1) if len(own) == 3 and own[axis] != 1]
            if len(axes) == 1 and len(context.shape(features)) == 3 and _agree(own[axes[0]], tokens):
                return [TokenMask(node, position, token_axis=axes[0])]
    return []


def add_masks(builder: Builder, context: GraphContext, masks: list[TokenMask]) -> str:
    """Add the nodes that give (examples, tokens) floats: 1 where all of `masks` let a token through, else 0."""
    result, *others = (mask.add_to(builder, context) for mask in masks)
    for other in others:
        result = builder.add("Mul", result, other, name="mask")
    return result
