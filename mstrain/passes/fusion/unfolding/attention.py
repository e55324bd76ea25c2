"""Attention that a file spells out goes to the attention kernel, where its scores would be large."""

from typing import NamedTuple

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.kernels.views import View
from mstrain.ops import attributes
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.differentiate.rules import without_masked_rows
from mstrain.passes.fusion.builder import all_floats
from mstrain.passes.fusion.views import scaling, views_of
from mstrain.passes.rewriter import Rewriter

_LEAST_TOKENS = 512  # with fewer, storing the scores can be faster than computing them twice
_HEADS_TO_TOKENS = (0, 2, 1, 3)


class _SpeltScores(NamedTuple):
    """`Softmax(scale * scores + bias)`, and whether a row of it that is NaN becomes zeros."""

    scores: Node
    scale: float
    bias: str
    zeroes_unseen: bool


def join_attention(graph: Graph) -> Graph:
    """MatMul(Softmax(scale * MatMul(q, k) + bias), v)  ->  KernelAttention(q, k, v, bias), over [examples, heads]."""
    found = {pair[0]: pair[1] for node in graph.nodes if node.op == "Softmax" and (pair := _around(graph, node))}
    learnt = dependents(graph, graph.variables) if found else ()
    builder = Rewriter(graph)
    for node in graph.nodes:
        if node in found and found[node].bias not in learnt:
            _add_attention(builder, found[node], node)
        else:
            builder.keep(node)
    return builder.finish()


def _own_producer(graph: Graph, name: str) -> Node | None:
    return graph.producers.get(name) if graph.sole_reader(name) else None


def _is_plain_product(graph: Graph, node: Node | None) -> bool:
    if not node or node.op != "MatMul" or node.input(2) or attributes(node)["transpose_a"]:
        return False
    left, right = (graph.types[name].shape for name in node.inputs[:2])
    return all_floats(graph, *node.inputs) and len(left) == len(right) == 4 and left[:2] == right[:2]


def _scaled_product(graph: Graph, name: str) -> tuple[Node, float] | None:
    node, scale = _own_producer(graph, name), 1.0
    while node and (scaled := scaling(graph, node)):
        node, scale = _own_producer(graph, scaled[0]), scale * scaled[1]
    return (node, scale) if node and _is_plain_product(graph, node) else None


def _around(graph: Graph, softmax: Node) -> tuple[Node, _SpeltScores] | None:
    """The product that mixes the values by a softmax, and how its scores come about."""
    (x,), (y,) = softmax.inputs, softmax.outputs
    shape, shares = graph.types[y].shape, without_masked_rows(graph, y)
    if len(shape) != 4 or min(shape[2:]) < _LEAST_TOKENS or attributes(softmax)["axis"] not in (-1, 3):
        return None
    mixing = graph.sole_reader(shares)
    if (
        not (mixing and _is_plain_product(graph, mixing))
        or mixing.inputs[1] == shares
        or attributes(mixing)["transpose_b"]
    ):
        return None
    addition = _own_producer(graph, x)
    splits = (addition.inputs, addition.inputs[::-1]) if addition and addition.op == "Add" else ((x, ""),)
    for scores, bias in splits:
        product = _scaled_product(graph, scores)
        if product and graph.types[scores].shape == shape and (not bias or _is_for_all_heads(graph, bias, shape[3])):
            return mixing, _SpeltScores(*product, bias, shares != y)
    return None


def _is_for_all_heads(graph: Graph, bias: str, keys: int) -> bool:
    shape = graph.types[bias].shape
    return all_floats(graph, bias) and shape[-1:] == (keys,) and shape[-3:-2] in ((), (1,))


def _by_token(builder: Rewriter, name: str, *, transposed: bool = False, shared: bool = False) -> tuple[str, float]:
    """An operand [examples, heads, tokens, features] as [examples, tokens, heads, features], and a factor on that.

    Args:
        transposed: Its last two axes are the other way round.
        shared: Heads that are copies of each other may be given once.
    """
    graph, perm = builder.source, (0, 1, 3, 2) if transposed else (0, 1, 2, 3)
    shape = tuple(graph.types[name].shape[axis] for axis in perm)
    order = View.whole(name, shape).strides
    for view, factor in views_of(graph, name, scaled=True):
        in_order = all(view.strides[axis] == stride for axis, stride, size in zip(perm, order, shape) if size > 1)
        if in_order and not view.offset and graph.types[view.tensor].size == np.prod(shape):
            source = _before_copying_heads(graph, view.tensor, shape) if shared else view.tensor
            heads = shape[1] * graph.types[source].size // graph.types[name].size
            return builder.add(
                "Transpose", builder.reshape(source, (shape[0], heads, *shape[2:])), perm=_HEADS_TO_TOKENS
            ), factor
    return builder.add("Transpose", name, perm=tuple(perm[axis] for axis in _HEADS_TO_TOKENS)), 1.0


def _before_copying_heads(graph: Graph, name: str, shape: tuple[int, ...]) -> str:
    node = graph.producers.get(name)
    if node and node.op in ("Expand", "Tile"):
        before, after = graph.types[node.inputs[0]].shape, graph.types[name].shape
        if (
            len(after) == 5
            and before == (*after[:2], 1, *after[3:])
            and (after[0], *after[3:]) == (shape[0], *shape[2:])
        ):
            return node.inputs[0]
    return name


def _add_attention(builder: Rewriter, spelling: _SpeltScores, mixing: Node) -> None:
    scores = spelling.scores
    query, query_factor = _by_token(builder, scores.inputs[0])
    for shared in (True, False):
        key, key_factor = _by_token(
            builder, scores.inputs[1], transposed=not attributes(scores)["transpose_b"], shared=shared
        )
        value, value_factor = _by_token(builder, mixing.inputs[1], shared=shared)
        if builder.types[key].shape[2] == builder.types[value].shape[2]:
            break
    if value_factor != 1:
        value = builder.add("Mul", value, builder.constant(np.float32(value_factor)))
    attrs = {"scale": spelling.scale * query_factor * key_factor, "zeroes_unseen": spelling.zeroes_unseen}
    mixed, _ = builder.add_many(
        "KernelAttention", 2, query, key, value, "", "", spelling.bias, name=mixing.name, **attrs
    )
    builder.add("Transpose", mixed, output=mixing.outputs[0], perm=_HEADS_TO_TOKENS)
