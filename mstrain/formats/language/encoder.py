"""The encoder of BERT and its relatives: RoBERTa, XLM-R and DistilBERT."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.language.layers import HIDDEN_STATE, INPUT_IDS, LOGITS, TOKENS, LayerBuilder
from mstrain.graph.enums import Activation, Reduction


class LayerNames(NamedTuple):
    """What a family's checkpoints call its layers.

    Attributes:
        block: How the names in each block start. The next eight are inside it.
        pooler: The dense layer on the first token, before `classifier`. "{}" stands for the encoder's own prefix.
        transform: The dense layer of a masked language model's head, before `transform_norm` and `words`.
        words_bias: The bias of `words`, where that has the table of embeddings as its weight.
    """

    block: str
    query: str
    key: str
    value: str
    attention_output: str
    attention_norm: str
    up: str
    down: str
    output_norm: str
    pooler: str
    classifier: str
    transform: str
    transform_norm: str
    words: str
    words_bias: str


@dataclass(frozen=True)
class EncoderConfig:
    """All that the graph of an encoder follows from.

    Attributes:
        family: Its `model_type` in Transformers.
        positions: The rows of the table of positions.
        token_types: The rows of the table of token types, or 0 if it has none. Every token has the first type.
        counts_past_padding: As in RoBERTa, positions start after `padding_id`, and pad tokens are not counted.
        residual_dropout: The rate after attention's output layer.
        pooler_dropout: The rate before the pooler.
        tied: A masked language model's output layer is the table of embeddings.
    """

    family: str
    names: LayerNames
    vocabulary_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    positions: int
    token_types: int
    epsilon: float
    activation: Activation
    padding_id: int | None
    dropout: float
    attention_dropout: float
    residual_dropout: float
    classifier_dropout: float
    pooler_dropout: float = 0.0
    pooler_activation: Activation = Activation.TANH
    transform_activation: Activation | None = None
    counts_past_padding: bool = False
    tied: bool = True

    def __post_init__(self) -> None:
        if self.hidden_size % self.heads:
            raise ModelError(f"{self.heads} heads cannot share {self.hidden_size} features evenly")
        if self.counts_past_padding and self.padding_id is None:
            raise ModelError(f"{self.family} counts its positions from pad_token_id, which is not set")
        if self.context_length < 1:
            raise ModelError(f"the table of {self.positions} positions has no room for a token")

    @property
    def context_length(self) -> int:
        """The most tokens that it takes."""
        return self.positions - ((self.padding_id or 0) + 1 if self.counts_past_padding else 0)


def add_encoder(builder: LayerBuilder, config: EncoderConfig, prefix: str) -> str:
    """Add all layers before the head, and return `HIDDEN_STATE`."""
    x = _embeddings(builder, config, f"{prefix}embeddings")
    for index in range(config.layers):
        name = f"{prefix}{config.names.block}.{index}"
        x = _attention(builder, config, x, name)
        x = _mlp(builder, config, x, name, HIDDEN_STATE if index == config.layers - 1 else "")
    return x


def _norm(builder: LayerBuilder, config: EncoderConfig, x: str, name: str, output: str = "") -> str:
    scale, offset = (builder.weight(f"{name}.{part}", config.hidden_size) for part in ("weight", "bias"))
    return builder.add("LayerNorm", x, scale, offset, name=name, output=output, epsilon=config.epsilon)


def _embeddings(builder: LayerBuilder, config: EncoderConfig, name: str) -> str:
    width = config.hidden_size
    x = builder.embedding(INPUT_IDS, f"{name}.word_embeddings", config.vocabulary_size, width, config.padding_id)
    if config.token_types:
        first = builder.constant(np.zeros(1, np.int32))
        x = builder.add("Add", x, builder.embedding(first, f"{name}.token_type_embeddings", config.token_types, width))
    builder.size_limits[TOKENS] = config.context_length
    padding_row = config.padding_id if config.counts_past_padding else None
    positions = builder.positions() if padding_row is None else _positions_past(builder, padding_row)
    places = builder.embedding(positions, f"{name}.position_embeddings", config.positions, width, padding_row)
    x = _norm(builder, config, builder.add("Add", x, places, name=name), f"{name}.LayerNorm")
    return builder.dropout(x, config.dropout, name)


def _positions_past(builder: LayerBuilder, padding_id: int) -> str:
    pad = builder.constant(np.int32(padding_id))
    counted = builder.add("Cast", builder.add("NotEqual", INPUT_IDS, pad), dtype=np.dtype(np.int32))
    counts = builder.add("Mul", builder.add("Accumulate", counted, kind=Reduction.SUM, axis=1), counted)
    return builder.add("Add", counts, pad)


def _attention(builder: LayerBuilder, config: EncoderConfig, x: str, name: str) -> str:
    names, width, size = config.names, config.hidden_size, config.hidden_size // config.heads
    query, key, value = (
        builder.regrouped(builder.dense(x, f"{name}.{layer}", width, width), config.heads, size, name=name)
        for layer in (names.query, names.key, names.value)
    )
    heads, rate = (config.heads, config.heads), config.attention_dropout
    mixed = builder.attention(query, key, value, name=f"{name}.attention", heads=heads, scale=size**-0.5, dropout=rate)
    change = builder.dense(builder.regrouped(mixed, width, name=name), f"{name}.{names.attention_output}", width, width)
    total = builder.add("Add", builder.dropout(change, config.residual_dropout, name), x, name=name)
    return _norm(builder, config, total, f"{name}.{names.attention_norm}")


def _mlp(builder: LayerBuilder, config: EncoderConfig, x: str, name: str, output: str) -> str:
    names = config.names
    wide = builder.dense(x, f"{name}.{names.up}", config.hidden_size, config.mlp_size)
    wide = builder.add("Activation", wide, name=name, kind=config.activation)
    change = builder.dense(wide, f"{name}.{names.down}", config.mlp_size, config.hidden_size)
    total = builder.add("Add", builder.dropout(change, config.dropout, name), x, name=name)
    return _norm(builder, config, total, f"{name}.{names.output_norm}", output)


def add_pooler(builder: LayerBuilder, config: EncoderConfig, hidden: str, prefix: str) -> str:
    """What a sequence classifier's last layer reads: a dense layer on the first token."""
    name, width = config.names.pooler.format(prefix), config.hidden_size
    first = builder.add("Gather", hidden, builder.constant(np.int32(0)), name=name, axis=1)
    pooled = builder.dense(builder.dropout(first, config.pooler_dropout, name), name, width, width)
    return builder.add("Activation", pooled, name=name, kind=config.pooler_activation)


def add_word_logits(builder: LayerBuilder, config: EncoderConfig, hidden: str, prefix: str) -> str:
    """Add the head of a masked language model, and return `LOGITS`."""
    names, width = config.names, config.hidden_size
    x = builder.dense(hidden, names.transform, width, width)
    x = builder.add("Activation", x, name=names.transform, kind=config.transform_activation or config.activation)
    x = _norm(builder, config, x, names.transform_norm)
    table = f"{prefix}embeddings.word_embeddings" if config.tied else None
    has_own_bias = not config.tied and f"{names.words}.bias" in builder.checkpoint
    weight = builder.word_weights(names.words, table, config.vocabulary_size, width)
    bias = builder.weight(f"{names.words}.bias" if has_own_bias else names.words_bias, config.vocabulary_size)
    return builder.add("MatMul", x, weight, bias, name=names.words, output=LOGITS, transpose_b=True)
