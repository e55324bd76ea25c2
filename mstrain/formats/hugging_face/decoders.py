"""A decoder's `config.json`, as Transformers 4 and 5 write it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.hugging_face.settings import FROM_TORCH, Settings, activation_name
from mstrain.formats.language.decoder import DecoderConfig
from mstrain.formats.language.rope import Rope, RopeScaling
from mstrain.graph import limits

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _defaults(*sizes: int, **others: Any) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes)) | others


_QWEN = _defaults(
    151936, 4096, 22016, 32, 32, num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096
)
DECODERS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("Llama", _defaults(32000, 4096, 11008, 32, 32, max_position_embeddings=2048)),
    "mistral": (
        "Mistral",
        _defaults(
            32000, 4096, 14336, 32, 32, num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
        ),
    ),
    "qwen2": ("Qwen2", _QWEN),
    "qwen3": ("Qwen3", _QWEN | {"head_dim": 128}),
    "gemma3_text": (
        "Gemma3",
        _defaults(262208, 2304, 9216, 26, 8, num_key_value_heads=4, max_position_embeddings=131072, sliding_window=4096)
        | {"head_dim": 256, "pad_token_id": 0, "tie_word_embeddings": True},
    ),
}
"""By `model_type`: how the names of its classes start, and what Transformers takes for the settings that are absent."""

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "finetuned",
    ),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_COMMON_ROPE_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH)


def read_decoder_config(written: Settings, family: str) -> DecoderConfig:
    settings = Settings(written.place, DECODERS[family][1] | dict(written.values))
    settings.require(partial_rotary_factor=1, rope_interleaved=False, is_causal=True, attention_chunk_size=None)
    settings.require(attn_logit_softcapping=None, use_bidirectional_attention=False, dual_chunk_attention_config=None)
    tokens, hidden, mlp, layers, heads = map(settings.count, _SIZES)
    head_size = settings.count("head_dim", hidden // heads)
    if max(layers, head_size) > limits.NODES:
        raise settings.error(f"{layers} layers with heads of size {head_size} are past the limit of {limits.NODES}")
    is_gemma = family == "gemma3_text"
    has_bias = family not in ("mistral", "qwen2") and settings.flag("attention_bias")
    config = DecoderConfig(
        family,
        vocabulary_size=tokens,
        hidden_size=hidden,
        mlp_size=mlp,
        layers=layers,
        heads=heads,
        key_value_heads=settings.count("num_key_value_heads", heads),
        head_size=head_size,
        context_length=settings.count("max_position_embeddings"),
        epsilon=settings.number("rms_norm_eps", 1e-6),
        rope=_rope(settings, _FULL, head_size // 2, 1e6 if is_gemma else 1e4),
        windows=_windows(settings, family, layers),
        activation=settings.activation(
            *(("hidden_activation", "gelu_pytorch_tanh") if is_gemma else ("hidden_act", "silu"))
        ),
        attention_dropout=settings.rate("attention_dropout", 0),
        qkv_bias=has_bias or family == "qwen2",
        output_bias=has_bias,
        mlp_bias=family == "llama" and settings.flag("mlp_bias"),
        head_norms=is_gemma or family == "qwen3",
        tied=settings.flag("tie_word_embeddings"),
        padding_id=settings.padding_id(tokens),
    )
    if not is_gemma:
        settings.require(final_logit_softcapping=None)
        return config
    return replace(
        config,
        window_rope=_rope(settings, _SLIDING, head_size // 2, 1e4),
        attention_scale=settings.positive("query_pre_attn_scalar", 256) ** -0.5,
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=math.sqrt(hidden),
        logit_cap=settings.number("final_logit_softcapping", 0),
    )


def _windows(settings: Settings, family: str, layers: int) -> tuple[int, ...]:
    if family == "llama":
        settings.require(sliding_window=None)
    is_qwen = family.startswith("qwen")
    is_on = settings.has("sliding_window") and (not is_qwen or settings.flag("use_sliding_window"))
    if settings.has("layer_types"):
        slides = [kind == _SLIDING for kind in settings.each("layer_types", Settings.choice, (_SLIDING, _FULL))]
        if any(slides) and not is_on:
            raise settings.error(f"layer_types has {_SLIDING!r}, but no sliding_window is in use")
    elif family == "gemma3_text":
        period = settings.count("sliding_window_pattern", 6)
        slides = [bool((index + 1) % period) for index in range(layers)]
    else:
        first = settings.count("max_window_layers", 28, minimum=0) if is_qwen else 0
        slides = [is_on and index >= first for index in range(layers)]
    return tuple(settings.count("sliding_window") if each else 0 for each in slides) if any(slides) else ()


def _rope(settings: Settings, layer_type: str, pairs: int, theta: float) -> Rope:
    """Transformers 5 has `rope_parameters`, perhaps by type of layer. Before, the base stood beside `rope_scaling`."""
    parameters = settings.section("rope_parameters")
    if parameters.has(_FULL) or parameters.has(_SLIDING):
        parameters = parameters.section(layer_type)
    if layer_type == _FULL and settings.section("rope_scaling").values:
        scaling = settings.section("rope_scaling")
        base = {key: value for key, value in parameters.values.items() if key == "rope_theta"}
        parameters = Settings(scaling.place, base | dict(scaling.values))
    theta = settings.positive("rope_theta" if layer_type == _FULL else "rope_local_base_freq", theta)
    kind = parameters.text("rope_type", parameters.text("type", "default"))
    if kind not in _ROPE_KEYS:
        raise parameters.error(f"the rope_type {kind!r:.80} is not supported. {FROM_TORCH}")
    unknown = [key for key in parameters.values if key not in (*_COMMON_ROPE_KEYS, *_ROPE_KEYS[kind])]
    parameters.require(partial_rotary_factor=1, **dict.fromkeys(unknown))
    rope, length = Rope(parameters.positive("rope_theta", theta)), settings.count("max_position_embeddings")
    if rope.theta <= 1:
        raise parameters.error(f"rope_theta: expected more than 1, got {rope.theta}")
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, scaling=RopeScaling.LINEAR, factor=parameters.positive("factor"))
    if kind == "dynamic":
        return replace(rope, scaling=RopeScaling.DYNAMIC, factor=parameters.positive("factor"), original_length=length)
    original = settings.count(_ORIGINAL_LENGTH, parameters.count(_ORIGINAL_LENGTH, length, minimum=2), minimum=2)
    rope = replace(rope, original_length=original)
    if kind == "llama3":
        return _llama3_rope(parameters, rope, pairs)
    factor = parameters.positive("factor", length / original)
    return _yarn_rope(parameters, rope, factor) if kind == "yarn" else _long_rope(parameters, rope, factor)


def _llama3_rope(parameters: Settings, rope: Rope, pairs: int) -> Rope:
    """A pair is slowed by the factor if it turns seldom in the original context, and not at all if it turns often."""
    low, high = parameters.positive("low_freq_factor"), parameters.positive("high_freq_factor")
    if high < low:
        raise parameters.error(f"expected a high_freq_factor of at least {low}, got {high}")
    turns = rope.unscaled(pairs) * rope.original_length / (2 * math.pi)
    kept = np.interp(turns, (low, high), (0, 1))
    return replace(rope, divisors=tuple((1 / (kept + (1 - kept) / parameters.positive("factor"))).tolist()))


def _yarn_rope(parameters: Settings, rope: Rope, factor: float) -> Rope:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = parameters.number("mscale", 0), parameters.number("mscale_all_dim", 0)
    return replace(
        rope,
        scaling=RopeScaling.YARN,
        factor=factor,
        beta_fast=parameters.number("beta_fast", 0) or rope.beta_fast,
        beta_slow=parameters.number("beta_slow", 0) or rope.beta_slow,
        truncate=parameters.flag("truncate", True),
        magnitude=parameters.positive(
            "attention_factor", growth(above) / growth(below) if above and below else growth(1)
        ),
    )


def _long_rope(parameters: Settings, rope: Rope, factor: float) -> Rope:
    short, long = (parameters.each(key, Settings.positive) for key in ("short_factor", "long_factor"))
    if not (short and long):
        raise parameters.error("longrope needs both short_factor and long_factor")
    magnitude = parameters.positive("attention_factor", math.sqrt(1 + math.log(max(factor, 1), rope.original_length)))
    return replace(rope, magnitude=magnitude, divisors=short, long_divisors=() if long == short else long)


def decoder_settings(config: DecoderConfig) -> dict[str, Any]:
    """The `config.json` of a decoder that came without one."""
    family, windows = config.family, config.windows or (0,) * config.layers
    if family not in DECODERS:
        raise ModelError(f"Transformers has no decoder {family!r}")
    sizes = config.vocabulary_size, config.hidden_size, config.mlp_size, config.layers, config.heads
    settings = {
        "architectures": [f"{DECODERS[family][0]}ForCausalLM"],
        "model_type": family,
        **dict(zip(_SIZES, sizes)),
        "num_key_value_heads": config.key_value_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": config.epsilon,
        "rope_theta": config.rope.theta,
        "rope_scaling": _rope_scaling(config.rope),
        "hidden_activation" if family == "gemma3_text" else "hidden_act": activation_name(config.activation),
        "attention_dropout": config.attention_dropout,
        "attention_bias": config.output_bias,
        "mlp_bias": config.mlp_bias,
        "tie_word_embeddings": config.tied,
        "pad_token_id": config.padding_id,
        "sliding_window": max(windows) or None,
    }
    if family.startswith("qwen"):
        settings["use_sliding_window"] = any(windows)
    if family not in ("llama", "mistral"):
        settings["layer_types"] = [_SLIDING if window else _FULL for window in windows]
    if family == "gemma3_text":
        settings["rope_local_base_freq"] = (config.window_rope or config.rope).theta
        settings["query_pre_attn_scalar"] = (
            round(config.attention_scale**-2) if config.attention_scale else config.head_size
        )
        settings["final_logit_softcapping"] = config.logit_cap or None
    return settings


def _rope_scaling(rope: Rope) -> dict[str, Any] | None:
    shared = {"factor": rope.factor, "attention_factor": rope.magnitude}
    shared |= {_ORIGINAL_LENGTH: rope.original_length} if rope.original_length else {}
    if rope.divisors:
        # LongRoPE takes any divisors, and so those of Llama 3 too.
        factors = {"short_factor": list(rope.divisors), "long_factor": list(rope.long_divisors or rope.divisors)}
        return {"rope_type": "longrope", **shared, **factors}
    if rope.scaling == RopeScaling.YARN:
        bounds = {"beta_fast": rope.beta_fast, "beta_slow": rope.beta_slow, "truncate": rope.truncate}
        return {"rope_type": "yarn", **shared, **bounds}
    return None if rope.scaling == RopeScaling.NONE else {"rope_type": rope.scaling.value, "factor": rope.factor}
