"""Rewriting a decoder's graph into a step that takes its next tokens, and keeps what it needs of the earlier ones."""

from collections.abc import Mapping

import numpy as np

from mstrain.formats.language.caches import present_of, with_cache
from mstrain.formats.language.layers import ATTENTION_MASK, INPUT_IDS, POSITION_IDS
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Builder, Graph, Node, TensorSpec, TensorType
from mstrain.passes.specialize import specialize
from mstrain.session.store import blank

START, LAST = "<start>", "<last position>"
"""Inputs: the position of a step's first token, and that of the last token which the text has so far."""
_INT = np.dtype(np.int32)
_INPUTS = (TensorSpec(INPUT_IDS, (1, None), _INT), TensorSpec(START, (), _INT), TensorSpec(LAST, (), _INT))


def takes_cache(graph: Graph) -> bool:
    """Whether tokens meet only in causal `Attention` nodes, and know their places from `POSITION_IDS`."""
    layers = [node for node in graph.nodes if node.op == "Attention"]
    is_causal = bool(layers) and all(node.attrs.get("causal") for node in layers)
    return is_causal and POSITION_IDS in graph.producers and INPUT_IDS in graph.input_names


def cached_step(graph: Graph, types: Mapping[str, TensorType], length: int, capacity: int) -> Graph:
    """The step over `length` tokens of a graph that `takes_cache`. Each layer's cache is a variable that it updates.

    Attention(q, k, v, mask)  ->  CachedAttention(q, k, v, cache, start)
    """
    builder, updates = Builder.rewriting(graph), dict[str, str]()
    for node in graph.nodes:
        if POSITION_IDS in node.outputs:
            builder.add("Add", builder.constant(np.arange(length)), START, output=POSITION_IDS)
        elif node.op == "Reduce" and _holds_positions(graph, node.inputs[0]):
            # Some ropes stretch with the length of the text, of which a step has only a part.
            last = builder.add("Reshape", builder.add("CastLike", LAST, node.inputs[0]), shape=(1,))
            builder.append(node.replace(inputs=(last,)))
        elif node.op == "Attention":
            _, _, heads, features = types[node.inputs[1]].shape
            cache = builder.variable(f"<cache {len(updates)}>", blank((2, heads, capacity, features)))
            updates[cache] = builder.fresh("cache")
            attrs = {"scale": node.attrs["scale"], "window": node.attrs.get("window", 0)}
            inputs, outputs = (*node.inputs[:3], cache, START), (node.outputs[0], updates[cache])
            builder.append(Node("CachedAttention", inputs, outputs, attrs, node.name))
        else:
            builder.append(node)
    return builder.graph(_INPUTS, graph.outputs[:1], updates=updates).pruned()


def key_types(graph: Graph) -> Mapping[str, TensorType]:
    """The types of the keys of each layer, for one token."""
    keys = graph.cut(node.inputs[1] for node in graph.nodes if node.op == "Attention")
    types = specialize(keys, [(1, 1)] * len(keys.inputs)).types
    return {name: types[name] for name in keys.outputs}


def _holds_positions(graph: Graph, name: str) -> bool:
    node = graph.producers.get(name)
    return node is not None and node.op == "Cast" and node.inputs[0] == POSITION_IDS


def takes_own_cache(file: ModelFile) -> bool:
    """Whether the file has a cache in which a mask can hide positions that are not in use, and takes any tokens."""
    if not file.cache or any(isinstance(size, int) for size in file.graph.inputs[0].shape[1:]):
        return False
    graph = with_cache(file).graph
    pasts = {present_of(name) for name in graph.input_names} - {None}
    return bool(pasts) and pasts <= set(graph.outputs) and {ATTENTION_MASK, POSITION_IDS} <= set(graph.input_names)


def sliding_step(file: ModelFile, length: int, capacity: int) -> Graph:
    """The step over `length` tokens of a model that `takes_own_cache`.

    The past always has `capacity` positions, and ends at the step's first token. The mask hides those before position 0,
    so `START` may be negative. Each step moves the whole cache.
    """
    graph = with_cache(file).graph
    builder, updates = Builder.rewriting(graph), {}
    places = builder.add("Add", builder.constant(np.arange(-capacity, length)[None]), START)
    zero = builder.constant(np.int32(0))
    builder.add(
        "Cast", builder.add("Greater", places, builder.constant(np.int32(-1))), output=ATTENTION_MASK, dtype=_INT
    )
    own = builder.add("Add", builder.constant(np.arange(length)[None]), START)
    builder.add("Maximum", own, zero, output=POSITION_IDS)
    builder.nodes += graph.nodes
    for spec in graph.inputs:
        if present := present_of(spec.name):
            sizes = (size if isinstance(size, int) else capacity for size in spec.shape[1:])
            builder.variables.add(builder.store(spec.name, blank((1, *sizes))))
            updates[spec.name] = builder.add("Slice", present, starts=(length,), ends=(capacity + length,), axes=(2,))
    return builder.graph(_INPUTS, graph.outputs[:1], updates=updates).pruned()


def without_logits(step: Graph) -> Graph:
    """The step that only fills the caches, for the tokens of a prompt. A program needs some output, so it gives `START`."""
    builder = Builder.extending(step)
    return builder.graph(step.inputs, [builder.add("Identity", START)], updates=step.updates).pruned()
