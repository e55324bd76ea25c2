"""The decoder of Llama and its relatives: Mistral, Qwen2, Qwen3 and Gemma 3."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.language.layers import HIDDEN_STATE, INPUT_IDS, LOGITS, TOKENS, LayerBuilder
from mstrain.formats.language.rope import Rope, add_angles
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Stored
from mstrain.graph.enums import Activation


@dataclass(frozen=True)
class DecoderConfig:
    """All that the graph of a decoder follows from.

    Attributes:
        family: Its `model_type` in Transformers. Only writers go by it.
        context_length: The most tokens that it was trained for. The graph takes more.
        windows: For each layer, its sliding window, or 0 if it attends to all earlier tokens. Empty if no layer has one.
        window_rope: That of the layers with a window, if they have their own.
        attention_scale: The factor on the scores. None for `head_size ** -0.5`.
        head_norms: Each head of the queries and keys has an RMSNorm.
        output_norms: So have the results of attention and of the MLP.
        norm_offset: What is added to the weight of each norm.
        logit_cap: Unless it is 0, the logits are `cap * tanh(x / cap)`.
        tied: The output layer is the table of embeddings.
        padding_id: The token whose embedding gets no gradient from the lookup.
    """

    family: str
    vocabulary_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    key_value_heads: int
    head_size: int
    context_length: int
    epsilon: float
    rope: Rope = field(default_factory=Rope)
    windows: tuple[int, ...] = ()
    window_rope: Rope | None = None
    activation: Activation = Activation.SWISH
    attention_scale: float | None = None
    attention_dropout: float = 0.0
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    output_norms: bool = False
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    tied: bool = False
    padding_id: int | None = None

    def __post_init__(self) -> None:
        if self.heads % self.key_value_heads:
            raise ModelError(f"{self.heads} heads cannot share {self.key_value_heads} heads of keys and values evenly")
        if self.head_size % 2:
            raise ModelError(f"rotary embeddings need heads of an even size, got {self.head_size}")
        if self.windows and len(self.windows) != self.layers:
            raise ModelError(f"expected a kind of attention for each of {self.layers} layers, got {len(self.windows)}")
        for rope in filter(None, (self.rope, self.window_rope)):
            for divisors in filter(None, (rope.divisors, rope.long_divisors)):
                if len(divisors) != self.head_size // 2:
                    raise ModelError(f"expected {self.head_size // 2} factors for the rope, got {len(divisors)}")


def decoder_file(config: DecoderConfig, checkpoint: Mapping[str, Stored], **fields: Any) -> ModelFile:
    """The language model with these weights, and the further `fields` of a `ModelFile`."""
    builder = LayerBuilder(checkpoint)
    add_logits(builder, config, add_decoder(builder, config))
    return builder.file(LOGITS, TOKENS, config.vocabulary_size, architecture=config, **fields)


def add_decoder(builder: LayerBuilder, config: DecoderConfig, prefix: str = "model.") -> str:
    """Add all layers before the head, and return `HIDDEN_STATE`.

    Tokens meet only in `Attention` nodes, and know their places only from `POSITION_IDS`. Rotary embeddings depend on
    distances alone, so neither padding on the left nor packing changes the positions that an example needs.
    """
    layers = _DecoderLayers(builder, config)
    x = builder.embedding(
        INPUT_IDS, f"{prefix}embed_tokens", config.vocabulary_size, config.hidden_size, config.padding_id
    )
    x = builder.scaled(x, config.embedding_scale, f"{prefix}embed_tokens")
    builder.positions()
    for index in range(config.layers):
        x = layers.block(x, f"{prefix}layers.{index}", config.windows[index] if config.windows else 0)
    return layers.norm(x, f"{prefix}norm", output=HIDDEN_STATE)


def add_logits(builder: LayerBuilder, config: DecoderConfig, hidden: str, prefix: str = "model.") -> str:
    """Add the output layer, and return `LOGITS`."""
    table = f"{prefix}embed_tokens" if config.tied else None
    weight = builder.word_weights("lm_head", table, config.vocabulary_size, config.hidden_size)
    if not config.logit_cap:
        return builder.add("MatMul", hidden, weight, name="lm_head", output=LOGITS, transpose_b=True)
    raw = builder.add("MatMul", hidden, weight, name="lm_head", transpose_b=True)
    bounded = builder.add("Activation", builder.scaled(raw, 1 / config.logit_cap), kind=Activation.TANH)
    return builder.add("Mul", bounded, builder.constant(np.float32(config.logit_cap)), output=LOGITS)


class _DecoderLayers:
    def __init__(self, builder: LayerBuilder, config: DecoderConfig) -> None:
        self._builder, self._config = builder, config
        self._angles: dict[Rope, tuple[str, str]] = {}

    def norm(self, x: str, name: str, size: int = 0, output: str = "") -> str:
        builder, config = self._builder, self._config
        scale = builder.weight(f"{name}.weight", size or config.hidden_size)
        if config.norm_offset:
            scale = builder.add("Add", scale, builder.constant(np.float32(config.norm_offset)), name=name)
        return builder.add("RMSNorm", x, scale, name=name, output=output, epsilon=config.epsilon)

    def block(self, x: str, name: str, window: int) -> str:
        builder, normed_after = self._builder, self._config.output_norms
        change = self._attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", window)
        if normed_after:
            change = self.norm(change, f"{name}.post_attention_layernorm")
        x = builder.add("Add", x, change, name=name)
        before = "pre_feedforward_layernorm" if normed_after else "post_attention_layernorm"
        change = self._mlp(self.norm(x, f"{name}.{before}"), f"{name}.mlp")
        if normed_after:
            change = self.norm(change, f"{name}.post_feedforward_layernorm")
        return builder.add("Add", x, change, name=name)

    def _attention(self, x: str, name: str, window: int) -> str:
        builder, config = self._builder, self._config
        size, rope = config.head_size, config.window_rope if window and config.window_rope else config.rope

        def project(letter: str, heads: int) -> str:
            y = builder.dense(x, f"{name}.{letter}_proj", config.hidden_size, heads * size, bias=config.qkv_bias)
            return builder.regrouped(y, heads, size, name=name)

        def rotated(letter: str, heads: int) -> str:
            y = project(letter, heads)
            if config.head_norms:
                y = self.norm(y, f"{name}.{letter}_norm", size)
            if rope not in self._angles:
                self._angles[rope] = add_angles(builder, rope, size // 2)
            return builder.add("Rotary", y, *self._angles[rope], name=name)

        mixed = builder.attention(
            rotated("q", config.heads),
            rotated("k", config.key_value_heads),
            project("v", config.key_value_heads),
            name=name,
            heads=(config.heads, config.key_value_heads),
            scale=config.attention_scale or size**-0.5,
            dropout=config.attention_dropout,
            causal=True,
            window=window,
        )
        mixed = builder.regrouped(mixed, config.heads * size, name=name)
        return builder.dense(mixed, f"{name}.o_proj", config.heads * size, config.hidden_size, bias=config.output_bias)

    def _mlp(self, x: str, name: str) -> str:
        builder, config = self._builder, self._config
        sizes = config.hidden_size, config.mlp_size
        gate = builder.dense(x, f"{name}.gate_proj", *sizes, bias=config.mlp_bias)
        gate = builder.add("Activation", gate, name=name, kind=config.activation)
        gated = builder.add("Mul", gate, builder.dense(x, f"{name}.up_proj", *sizes, bias=config.mlp_bias), name=name)
        return builder.dense(gated, f"{name}.down_proj", *sizes[::-1], bias=config.mlp_bias)
