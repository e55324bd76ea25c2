"""The fused ops that onnxruntime-genai writes for decoders."""

from mstrain.formats.onnx.hints import FLOAT, Hint
from mstrain.formats.onnx.registry import Texts, reader
from mstrain.formats.onnx.site import Site
from mstrain.passes.attention import add_rotation


# `stash_type` names the precision of the statistics, which is float32 here.
@reader("SimplifiedLayerNormalization")
def simplified_layer_norm(
    builder: Site, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Texts:
    if axis not in (-1, (builder.rank(x) or 0) - 1):
        raise ValueError(f"axis: expected the last one, got {axis}")
    return builder.add("RMSNorm", x, scale, epsilon=epsilon), _no_statistics(builder)


@reader("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    builder: Site, x: str, skip: str, scale: str, bias: str = "", *, epsilon: float = 1e-12
) -> Texts:
    total = builder.add("Add", builder.add("Add", x, bias) if bias else x, skip)
    return builder.add("RMSNorm", total, scale, epsilon=epsilon), *[_no_statistics(builder)] * 2, total


def _no_statistics(builder: Site) -> str:
    return builder.withheld("its statistics exist only in a training step")


@reader("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    builder: Site, x: str, positions: str, cos: str, sin: str, *,
    interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> str:  # fmt: skip
    """`x` is [examples, tokens, width] or [examples, heads, tokens, features]. `positions` may be just the first one."""
    table, rank = builder.stored(cos), builder.rank(x)
    if table is None or table.ndim != 2 or rank not in (3, 4) or builder.rank(positions) not in (0, 1, 2):
        raise ValueError("expected stored tables of angles, an input of rank 3 or 4, and positions of a known rank")
    builder.model.constants.update((cos, sin))
    if rank == 4:
        heads = builder.add("Transpose", x, perm=(0, 2, 1, 3))
    else:
        sizes = (num_heads, -1) if rotary_embedding_dim else (-1, 2 * table.shape[1])
        heads = builder.add("Reshape", x, shape=(0, 0, *sizes), copy_zeros=True)
    if builder.rank(positions) != 2:
        positions = builder.add("Add", builder.positions(heads, 1), positions)
    pairs = rotary_embedding_dim // 2 or table.shape[1]
    if pairs < table.shape[1]:
        cos, sin = (builder.add("Slice", part, starts=(0,), ends=(pairs,), axes=(1,)) for part in (cos, sin))
    angles = [builder.add("Unsqueeze", builder.add("Gather", part, positions), axes=(-2,)) for part in (cos, sin)]
    y = add_rotation(
        builder, heads, *angles, pairs=pairs, interleaved=bool(interleaved), whole=not rotary_embedding_dim
    )
    if rank == 4:
        return builder.add("Transpose", y, perm=(0, 2, 1, 3))
    return builder.add("Reshape", y, shape=(0, 0, -1), copy_zeros=True)


# `total`, the count of positions, follows from the shapes.
@reader("com.microsoft.GroupQueryAttention")
def group_query_attention(
    builder: Site, query: str, key: str = "", value: str = "", past_key: str = "", past_value: str = "", last: str = "",
    total: str = "", cos: str = "", sin: str = "", *others: str, num_heads: int, kv_num_heads: int, scale: float = 0.0,
    local_window_size: int = -1, do_rotary: int = 0, rotary_interleaved: int = 0, softcap: float = 0.0,
) -> Texts:  # fmt: skip
    if softcap or any(others):
        raise ValueError("softcap, position_ids, a bias, sinks, norms and quantised caches are not supported")
    if not last or bool(key) != bool(value) or bool(past_key) != bool(past_value) or (do_rotary and not (cos and sin)):
        raise ValueError("expected seqlens_k, keys and values in pairs, and both tables of angles for do_rotary")
    if min(num_heads, kv_num_heads) < 1 or num_heads % kv_num_heads or not local_window_size:
        raise ValueError("expected num_heads to be a multiple of kv_num_heads, and a local_window_size other than 0")
    tables = (cos, sin) if do_rotary else ()
    builder.model.constants.update(builder.model.stored.keys() & tables)
    return builder.add_many(
        "GroupQueryAttention", 3, query, key, value, past_key, past_value, last, *tables,
        hints=[Hint(FLOAT, rank) for rank in (3, 4, 4)], heads=num_heads, key_heads=kv_num_heads, scale=scale,
        window=max(local_window_size, 0), interleaved=bool(rotary_interleaved),
    )  # fmt: skip
