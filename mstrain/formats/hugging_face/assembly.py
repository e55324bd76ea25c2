"""The graph that a `config.json` describes: a decoder or an encoder, and the head that its class names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import StrEnum

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.hugging_face.decoders import DECODERS, read_decoder_config
from mstrain.formats.hugging_face.encoders import ENCODERS, read_encoder_config
from mstrain.formats.hugging_face.sentence_modules import EMBEDDING, SentenceModule, add_modules
from mstrain.formats.hugging_face.settings import FROM_TORCH, Settings
from mstrain.formats.language.decoder import DecoderConfig, add_decoder, add_logits
from mstrain.formats.language.encoder import EncoderConfig, add_encoder, add_pooler, add_word_logits
from mstrain.formats.language.layers import ATTENTION_MASK, HIDDEN_STATE, INPUT_IDS, LOGITS, TOKENS, LayerBuilder
from mstrain.formats.language.pooling import TokenPooling, add_pooling
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Stored


class HeadKind(StrEnum):
    """By how the name of the class ends."""

    CAUSAL_LM = "ForCausalLM"
    MASKED_LM = "ForMaskedLM"
    PRE_TRAINING = "ForPreTraining"
    SEQUENCE_CLASSES = "ForSequenceClassification"
    TOKEN_CLASSES = "ForTokenClassification"
    NONE = "Model"


class Blueprint:
    """What a folder says of its model. It is checked before any weight is read, or downloaded.

    Attributes:
        base_prefix: How the names of the weights before the head start, in a checkpoint that has one.
    """

    def __init__(self, settings: Settings, modules: Sequence[SentenceModule] = ()) -> None:
        family = settings.text("model_type")
        if family not in DECODERS and family not in ENCODERS:
            known = ", ".join((*DECODERS, *ENCODERS))
            raise ModelError(
                f"the model_type {family!r:.80} is not supported; those that load are {known}. {FROM_TORCH}"
            )
        settings.require(quantization_config=None, pruned_heads=None, per_layer_config=None)
        if own_code := [key for key in settings.section("auto_map").values if key.startswith("AutoModel")]:
            raise settings.error(f"auto_map gives {own_code[0]:.80} code of its own, which is not run. {FROM_TORCH}")
        self.settings, self.modules = settings, modules
        self.config = (read_decoder_config if family in DECODERS else read_encoder_config)(settings, family)
        self.base_prefix = ENCODERS.get(family, "model.")
        self.head = HeadKind.NONE if modules else self._head()

    def _head(self) -> HeadKind:
        is_decoder = isinstance(self.config, DecoderConfig)
        if not (classes := self.settings.each("architectures", Settings.text)):
            return HeadKind.CAUSAL_LM if is_decoder else HeadKind.NONE
        others = (HeadKind.MASKED_LM, HeadKind.PRE_TRAINING) if is_decoder else (HeadKind.CAUSAL_LM,)
        for kind in HeadKind:
            if kind not in others and classes[0].endswith(kind) and not classes[0].endswith("HeadModel"):
                return kind
        raise self.settings.error(f"the head of {classes[0]!r:.80} is not supported. {FROM_TORCH}")

    @property
    def classifier(self) -> str:
        """The last layer of a classifier, or ""."""
        if self.head not in (HeadKind.SEQUENCE_CLASSES, HeadKind.TOKEN_CLASSES):
            return ""
        if isinstance(self.config, DecoderConfig):
            return "score"
        return self.config.names.classifier if self.head == HeadKind.SEQUENCE_CLASSES else "classifier"

    @property
    def words(self) -> str:
        """The output layer that a language model of this family has."""
        return "lm_head" if isinstance(self.config, DecoderConfig) else self.config.names.words

    def prefix(self, checkpoint: Mapping[str, Stored]) -> str:
        return self.base_prefix if any(name.startswith(self.base_prefix) for name in checkpoint) else ""

    def table(self, checkpoint: Mapping[str, Stored]) -> str:
        """The name of the table of embeddings."""
        layer = "embed_tokens" if isinstance(self.config, DecoderConfig) else "embeddings.word_embeddings"
        return f"{self.prefix(checkpoint)}{layer}.weight"

    def build(self, checkpoint: Mapping[str, Stored]) -> ModelFile:
        config, prefix, builder = self.config, self.prefix(checkpoint), LayerBuilder(checkpoint)
        # As in Transformers, an output layer that differs from the table is not tied to it.
        own, table = checkpoint.get(f"{self.words}.weight"), checkpoint.get(self.table(checkpoint))
        if config.tied and own is not None and table is not None and not np.array_equal(own, table):
            config = replace(config, tied=False)
        if isinstance(config, DecoderConfig):
            hidden = add_decoder(builder, config, prefix)
        else:
            hidden = add_encoder(builder, config, prefix)
        if self.modules:
            return builder.file(EMBEDDING, add_modules(builder, self.modules, hidden, config.hidden_size))
        if self.head == HeadKind.NONE:
            return builder.file(HIDDEN_STATE, TOKENS, config.hidden_size)
        if self.classifier:
            return self._with_classifier(builder, hidden, prefix)
        if isinstance(config, EncoderConfig):
            return builder.file(add_word_logits(builder, config, hidden, prefix), TOKENS, config.vocabulary_size)
        add_logits(builder, config, hidden, prefix)
        return builder.file(LOGITS, TOKENS, config.vocabulary_size, architecture=config)

    def _with_classifier(self, builder: LayerBuilder, x: str, prefix: str) -> ModelFile:
        config, settings, per_token = self.config, self.settings, self.head == HeadKind.TOKEN_CLASSES
        has_bias, rate = True, 0.0
        if isinstance(config, EncoderConfig):
            x = x if per_token else add_pooler(builder, config, x, prefix)
            rate = config.dropout if per_token and config.family == "distilbert" else config.classifier_dropout
        elif per_token:
            has_bias = settings.flag("token_classification_bias", True)
            rate = settings.rate("classifier_dropout", settings.rate("hidden_dropout", 0.1))
        else:
            has_bias, x = False, _last_token(builder, x, config.padding_id)
        count = len(settings.section("id2label").values) or settings.count("num_labels", 2)
        x = builder.dropout(x, rate, self.classifier)
        builder.dense(x, self.classifier, config.hidden_size, count, bias=has_bias, output=LOGITS)
        return builder.file(LOGITS, *((TOKENS, count) if per_token else (count,)))


def _last_token(builder: LayerBuilder, hidden: str, padding_id: int | None) -> str:
    """The last that the mask lets through, and that is no pad token."""
    if padding_id is None:
        return add_pooling(builder, hidden, TokenPooling.LAST)
    is_word = builder.add("NotEqual", INPUT_IDS, builder.constant(np.int32(padding_id)))
    mask = builder.add("Mul", ATTENTION_MASK, builder.add("Cast", is_word, dtype=np.dtype(np.int32)))
    return add_pooling(builder, hidden, TokenPooling.LAST, mask)
