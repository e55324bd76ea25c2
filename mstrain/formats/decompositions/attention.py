"""Attention, and rotary position embeddings."""

from mstrain.formats.decompositions.builder import SymbolicBuilder, Values, decomposes
from mstrain.graph import Node
from mstrain.ops import attributes
from mstrain.passes.attention import add_attention_mask, add_spelt_attention


@decomposes("Attention")
def _attention(builder: SymbolicBuilder, node: Node) -> Values:
    (query, key, value, segments, start), attrs = map(node.input, range(5)), attributes(node)
    heads = builder.sizes(query, [2])[0], builder.sizes(key, [2])[0]
    mask = add_attention_mask(builder, query, key, segments, start, causal=attrs["causal"], window=attrs["window"])
    return add_spelt_attention(builder, query, key, value, mask, heads=heads, scale=attrs["scale"], name=node.name)


@decomposes("Rotary")
def _rotary(builder: SymbolicBuilder, node: Node) -> Values:
    x, cos, sin = node.inputs
    axis = builder.rank(x) - 1
    first, second = builder.many("Split", 2, x, axis=axis, sizes=(builder.sizes(x, [axis])[0] // 2,) * 2)
    low = builder("Sub", builder("Mul", first, cos), builder("Mul", second, sin))
    high = builder("Add", builder("Mul", second, cos), builder("Mul", first, sin))
    return builder("Concat", low, high, axis=axis)
