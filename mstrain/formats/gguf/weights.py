"""A decoder's weights, between the names and the order of rows that GGUF has and those of Transformers."""

import re
from collections.abc import Iterator

import jax
import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.gguf.container import FileTensor, PendingTensor
from mstrain.formats.gguf.decoders import architecture_of
from mstrain.formats.gguf.tensor_types import BlockType
from mstrain.formats.language.decoder import DecoderConfig
from mstrain.formats.mapped import drop_pages
from mstrain.graph import Quantized, Stored
from mstrain.graph.tensors import is_worth_keeping_in_16_bits

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_PLAIN_NORMS = {"ffn_norm": "post_attention_layernorm"}
_OUTPUT_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_ROTATED = re.compile(r"blk\.\d+\.attn_([qk])\.(weight|bias|weight\.lora_b)")
_CHUNK_ELEMENTS = 2**21


def our_names(config: DecoderConfig) -> dict[str, str]:
    """By each name that GGUF can have for a weight or a bias of this decoder, that of Transformers."""
    inner = _INNER | (_OUTPUT_NORMS if config.output_norms else _PLAIN_NORMS)
    layers = _OUTER | {
        f"blk.{index}.{theirs}": f"model.layers.{index}.{ours}"
        for index in range(config.layers)
        for theirs, ours in inner.items()
    }
    return {f"{theirs}.{part}": f"{ours}.{part}" for theirs, ours in layers.items() for part in ("weight", "bias")}


def file_rows(config: DecoderConfig, name: str, rows: int) -> np.ndarray | None:
    """For each of our rows, its place in GGUF's tensor `name`. None if they are in the same order.

    In the architecture "llama", the two rows that rotate together lie side by side, rather than half a head apart.
    """
    if architecture_of(config) != "llama" or not _ROTATED.fullmatch(name) or rows % config.head_size:
        return None
    return np.arange(rows).reshape(-1, config.head_size // 2, 2).swapaxes(1, 2).ravel()


def _pieces(shape: tuple[int, ...], order: np.ndarray | None) -> Iterator[tuple[slice, slice | np.ndarray]]:
    """Runs of rows, and the rows that `order` puts there."""
    step = max(1, _CHUNK_ELEMENTS // shape[-1]) if len(shape) > 1 else shape[0]
    for start in range(0, shape[0], step):
        rows = slice(start, start + step)
        yield rows, rows if order is None else order[rows]


def read_weight(config: DecoderConfig, name: str, tensor: FileTensor) -> Stored:
    """A packed weight is put on the device, where a model can keep it without a copy."""
    order, blocks = file_rows(config, name, tensor.shape[0]), tensor.blocks
    if not tensor.kind.encoding:
        values = blocks if order is None else blocks[order]
        if is_worth_keeping_in_16_bits(values) and order is not None:
            drop_pages(blocks)
            return jax.tree.map(jax.device_put, Quantized.of_floats(values))
        return values
    if len(tensor.shape) != 2:
        raise ModelError(f"the tensor {name!r}: expected a matrix for {tensor.kind.name}, got shape {tensor.shape}")
    first = tensor.kind.decode(blocks[[0, 0]])
    whole = jax.tree.map(lambda part: _with_rows(part, len(blocks)), first)
    for rows, source in _pieces(tensor.shape, order):
        piece = tensor.kind.decode(blocks[source])
        if not (np.isfinite(piece.scale).all() and np.isfinite(piece.offset).all()):
            raise ModelError(f"the tensor {name!r} is damaged: it has scales that are not finite")
        for part, found in zip(whole.parts, piece.parts):
            part[rows] = found
        drop_pages(blocks)
    return jax.tree.map(jax.device_put, whole)


def _with_rows(part: np.ndarray, rows: int) -> np.ndarray:
    """Room for a part, unless all rows share it. It is aligned, so that the device takes it as it is."""
    if len(part) == 1:
        return part
    size = rows * part[0].nbytes
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(part.dtype).reshape(rows, -1)


def pending_weight(config: DecoderConfig, name: str, tensor: Stored, kind: BlockType) -> PendingTensor:
    """`kind` is a type of floats, or the `type_of` the tensor."""
    places = file_rows(config, name, tensor.shape[0])

    def chunks() -> Iterator[np.ndarray]:
        for _, rows in _pieces(tensor.shape, None if places is None else places.argsort()):
            piece = jax.tree.map(lambda part, rows=rows: part if len(part) == 1 else part[rows], tensor)
            yield (
                kind.encode(piece) if kind.encoding and isinstance(piece, Quantized) else np.asarray(piece, kind.block)
            )

    return PendingTensor(tensor.shape, kind, chunks())
