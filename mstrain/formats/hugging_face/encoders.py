"""An encoder's `config.json`."""

from mstrain.formats.hugging_face.settings import Settings
from mstrain.formats.language.encoder import EncoderConfig, LayerNames
from mstrain.graph.enums import Activation

ENCODERS = {"bert": "bert.", "roberta": "roberta.", "xlm-roberta": "roberta.", "distilbert": "distilbert."}
"""By `model_type`: how the names of the encoder's weights start in a model with a head."""

_BERT = LayerNames(
    block="encoder.layer",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    output_norm="output.LayerNorm",
    pooler="{}pooler.dense",
    classifier="classifier",
    transform="cls.predictions.transform.dense",
    transform_norm="cls.predictions.transform.LayerNorm",
    words="cls.predictions.decoder",
    words_bias="cls.predictions.bias",
)
_ROBERTA = _BERT._replace(
    pooler="classifier.dense",
    classifier="classifier.out_proj",
    transform="lm_head.dense",
    transform_norm="lm_head.layer_norm",
    words="lm_head.decoder",
    words_bias="lm_head.bias",
)
_DISTILBERT = LayerNames(
    block="transformer.layer",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    output_norm="output_layer_norm",
    pooler="pre_classifier",
    classifier="classifier",
    transform="vocab_transform",
    transform_norm="vocab_layer_norm",
    words="vocab_projector",
    words_bias="vocab_projector.bias",
)


def read_encoder_config(written: Settings, family: str) -> EncoderConfig:
    is_roberta = ENCODERS[family] == "roberta."
    settings = Settings(written.place, {"pad_token_id": int(is_roberta), **written.values})
    settings.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False, is_causal=False)
    if family == "distilbert":
        return _distilbert_config(settings)
    tokens = settings.count("vocab_size", 50265 if family == "roberta" else 30522)
    dropout = settings.rate("hidden_dropout_prob", 0.1)
    classifier_dropout = settings.rate("classifier_dropout", dropout)
    return EncoderConfig(
        family,
        _ROBERTA if is_roberta else _BERT,
        vocabulary_size=tokens,
        hidden_size=settings.count("hidden_size", 768),
        mlp_size=settings.count("intermediate_size", 3072),
        layers=settings.count("num_hidden_layers", 12),
        heads=settings.count("num_attention_heads", 12),
        positions=settings.count("max_position_embeddings", 512),
        token_types=settings.count("type_vocab_size", 2),
        epsilon=settings.number("layer_norm_eps", 1e-12),
        activation=settings.activation("hidden_act", "gelu"),
        padding_id=settings.padding_id(tokens),
        dropout=dropout,
        attention_dropout=settings.rate("attention_probs_dropout_prob", 0.1),
        residual_dropout=dropout,
        classifier_dropout=classifier_dropout,
        pooler_dropout=classifier_dropout if is_roberta else 0,
        transform_activation=Activation.GELU if is_roberta else None,
        counts_past_padding=is_roberta,
        tied=settings.flag("tie_word_embeddings", True),
    )


def _distilbert_config(settings: Settings) -> EncoderConfig:
    def size(key: str, usual_key: str, default: int) -> int:
        return settings.count(usual_key, settings.count(key, default))

    tokens = settings.count("vocab_size", 30522)
    return EncoderConfig(
        "distilbert",
        _DISTILBERT,
        vocabulary_size=tokens,
        hidden_size=size("dim", "hidden_size", 768),
        mlp_size=settings.count("hidden_dim", 3072),
        layers=size("n_layers", "num_hidden_layers", 6),
        heads=size("n_heads", "num_attention_heads", 12),
        positions=settings.count("max_position_embeddings", 512),
        token_types=0,
        epsilon=1e-12,
        activation=settings.activation("activation", "gelu"),
        padding_id=settings.padding_id(tokens),
        dropout=settings.rate("dropout", 0.1),
        attention_dropout=settings.rate("attention_dropout", 0.1),
        residual_dropout=0,
        classifier_dropout=settings.rate("seq_classif_dropout", 0.2),
        pooler_activation=Activation.RELU,
        tied=settings.flag("tie_word_embeddings", True),
    )
