"""Token ids. `embeddingND` reads them as they were given, and any arithmetic rounds those above 2,048."""

import functools
from collections.abc import Iterator

import numpy as np

from mstrain.formats.coreml.network import (
    COMPARISONS,
    HALF_WHOLE,
    CoreMLBuilder,
    Writer,
    levels_and_gains,
    moves_elements,
    weights,
)
from mstrain.formats.coreml.table import MOST_AXES
from mstrain.graph import Graph, Node, Quantized, Stored
from mstrain.ops import OPS, attributes
from mstrain.ops.evaluate import apply
from mstrain.passes.analysis.roles import dependents


def writers(builder: CoreMLBuilder) -> dict[Node, Writer]:
    graph = builder.graph
    exact, counts = _exact_values(builder), _id_counts(builder)
    found: dict[Node, Writer] = {}
    for node in graph.nodes:
        ids = [name for name in node.inputs if name in counts]
        if _is_large_lookup(builder, node):
            found[node] = functools.partial(_embedding, may_be_negative=node.inputs[1] not in exact)
        elif node.op == "Cast" and ids and node.output(0) in counts:
            # Truncating floats that hold ids would be arithmetic.
            found[node] = lambda builder, x: x
        elif node.op in ("ArgMax", "ArgMin") and ids and len(builder.shape(ids[0])) < MOST_AXES:
            found[node] = functools.partial(_extreme_id, count=counts[ids[0]])
        elif ids and (table := _tabulated(builder, node, ids[0], counts[ids[0]])) is not None:
            found[node] = functools.partial(_function_of_ids, ids=ids[0], table=table)
    return found


def hazards(builder: CoreMLBuilder) -> Iterator[str]:
    exact, data = _exact_values(builder), dependents(builder.graph, builder.graph.input_names)
    for node in builder.graph.nodes:
        if _is_large_lookup(builder, node) and node.inputs[1] in data and node.inputs[1] not in exact:
            yield f"{node} looks up computed ids, which float16 rounds above {HALF_WHOLE}"


def _is_large_lookup(builder: CoreMLBuilder, node: Node) -> bool:
    if node.op != "Gather" or node.inputs[0] not in builder.tensors:
        return False
    shape = builder.shape(node.inputs[0])
    is_large = attributes(node)["axis"] in (0, -len(shape)) and (shape[0] or 0) > HALF_WHOLE
    return is_large and len(builder.shape(node.inputs[1])) < MOST_AXES


def _exact_values(builder: CoreMLBuilder) -> set[str]:
    """The inputs and the places that layers find, and what is only picked from those or rearranged."""
    exact = set(builder.graph.input_names)
    for node in builder.graph.nodes:
        if node.op in ("ArgMax", "ArgMin", "TopK"):
            exact.add(node.output(1 if node.op == "TopK" else 0))
        elif moves_elements(node) and exact.issuperset(node.inputs if node.op == "Concat" else node.inputs[:1]):
            exact.update(node.outputs)
    return exact


def _id_counts(builder: CoreMLBuilder) -> dict[str, int]:
    """For each value that holds only ids of a large table, how many ids there are."""
    graph, exact = builder.graph, _exact_values(builder)
    counts: dict[str, int] = {}
    for node in graph.nodes:
        if _is_large_lookup(builder, node) and node.inputs[1] in exact:
            rows = builder.tensors[node.inputs[0]].shape[0]
            for name in _with_same_elements(graph, node.inputs[1]):
                counts[name] = min(rows, counts.get(name, rows))
    for node in graph.nodes:
        if moves_elements(node) and node.op != "Concat" and node.input(0) in counts:
            counts = dict.fromkeys(node.outputs, counts[node.input(0)]) | counts
    return counts


def _with_same_elements(graph: Graph, name: str) -> Iterator[str]:
    """`name`, and the values that it is a whole rearrangement of."""
    yield name
    node = graph.producers.get(name)
    if node and (OPS[node.op].reshapes or node.op in ("Identity", "Cast", "Transpose")):
        yield from _with_same_elements(graph, node.inputs[0])


def _tabulated(builder: CoreMLBuilder, node: Node, ids: str, count: int) -> np.ndarray | None:
    """The result of an elementwise node for each id, if only ids vary in it and rounding them would matter."""
    others = [name for name in node.inputs if name and name != ids]
    numbers = [builder.scalar(name) for name in others]
    if not OPS[node.op].elementwise or moves_elements(node) or not others or None in numbers or node.refs:
        return None
    if builder.dtype(ids).kind == "f" or len(builder.shape(ids)) != len(builder.shape(node.output(0))):
        return None
    if len(builder.shape(ids)) == MOST_AXES or (node.op in COMPARISONS and abs(numbers[0] or 0) < HALF_WHOLE):
        return None
    operands = {name: np.ravel(builder.tensors[name]) for name in others}
    operands[ids] = np.arange(count, dtype=builder.dtype(ids))
    return np.asarray(apply(node, [operands.get(name) for name in node.inputs])[0], np.float32)


def _rows(builder: CoreMLBuilder, table: Stored, ids: str) -> str:
    """The rows of a matrix, for ids whose last axis has the size 1."""
    if isinstance(table, Quantized) and table.scale.shape[0] > 1:
        # The layer has a scale for each column, so that of a row is looked up too.
        levels, gains, shifts = levels_and_gains(table)
        scaled = builder.binary("multiply", _rows(builder, levels, ids), _rows(builder, gains, ids))
        return builder.binary("add", scaled, _rows(builder, shifts, ids)) if shifts.any() else scaled
    rows, columns = table.shape
    stored = weights(table.transpose((1, 0)))
    return builder.add("embeddingND", ids, vocabSize=rows, embeddingSize=columns, weights=stored)


def _looked_up(builder: CoreMLBuilder, table: Stored, ids: str, rank: int) -> str:
    """`table[ids]`, for a vector or a matrix and ids of `rank` axes."""
    matrix = table if table.ndim == 2 else np.asarray(table)[:, None]
    y = _rows(builder, matrix, builder.add("expandDims", ids, axes=[-1]))
    if table.ndim == 1:
        return builder.add("squeeze", y, axes=[-1])
    return builder.add("squeeze", y, axes=[0]) if rank == 0 else y


def _embedding(builder: CoreMLBuilder, table: str, ids: str, *, may_be_negative: bool) -> str:
    tensor, rank = builder.tensors[table], len(builder.shape(ids))
    if may_be_negative:
        wrapped = builder.binary("add", ids, float(tensor.shape[0]))
        ids = builder.add("whereBroadcastable", builder.add("lessThan", ids, alpha=0.0), wrapped, ids)
    if tensor.ndim <= 2:
        return _looked_up(builder, tensor, ids, rank)
    flat = _looked_up(builder, np.asarray(tensor).reshape(tensor.shape[0], -1), ids, rank)
    spread = builder.add("expandDims", flat, axes=range(2 - tensor.ndim, 0))
    return builder.reshape_keeping(spread, (*[0] * rank, *tensor.shape[1:]))


def _function_of_ids(builder: CoreMLBuilder, *inputs: str, ids: str, table: np.ndarray) -> str:
    return _looked_up(builder, table, ids, len(builder.shape(ids)))


def _extreme_id(builder: CoreMLBuilder, ids: str, *, count: int) -> str:
    """The place of the largest or smallest id, as CLIP finds its end token: by the high digits, then by the low ones."""
    (axis,), rank = builder.fixed("axis"), len(builder.shape(ids))
    order = np.arange(count, dtype=np.float32)[:: 1 if builder.node.op == "ArgMax" else -1]
    high, low = (_looked_up(builder, digits, ids, rank) for digits in np.divmod(order, HALF_WHOLE))
    leading = builder.add("equal", high, builder.add("reduceMax", high, axes=[axis], keepDims=True))
    scores = builder.binary("multiply", leading, builder.binary("add", low, 1.0))
    return builder.add("argMax", scores, axis=axis, removeDim=not builder.attrs["keepdims"])
