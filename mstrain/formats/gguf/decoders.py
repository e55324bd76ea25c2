"""A decoder's configuration, as the keys of a GGUF file state it and as llama.cpp completes it."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.errors import ModelError
from mstrain.formats.hugging_face.settings import FROM_TORCH, Settings
from mstrain.formats.language.decoder import DecoderConfig
from mstrain.formats.language.rope import Rope, RopeScaling
from mstrain.graph import limits
from mstrain.graph.enums import Activation

ARCHITECTURE_KEY, DIVISORS = "general.architecture", "rope_freqs.weight"
_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
_ARCHITECTURES = {family: name for name, family in _FAMILIES.items()} | {"mistral": "llama"}
_SIZES = {
    "hidden_size": "embedding_length",
    "mlp_size": "feed_forward_length",
    "layers": "block_count",
    "heads": "attention.head_count",
    "context_length": "context_length",
}
_WINDOW, _PATTERN, _WINDOW_BASE = "attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"
_SCALING, _FACTOR, _MAGNITUDE = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_ORIGINAL_LENGTH, _CAP = "rope.scaling.original_context_length", "final_logit_softcapping"
_EPSILON, _KEY_HEADS, _HEAD_SIZE = "attention.layer_norm_rms_epsilon", "attention.head_count_kv", "attention.key_length"
_SAME_AS_HEAD_SIZE = ("attention.value_length", "rope.dimension_count")
_READ = (*_SIZES.values(), _EPSILON, _KEY_HEADS, _HEAD_SIZE, _WINDOW, _SCALING, _FACTOR, _MAGNITUDE, _ORIGINAL_LENGTH)
_READ += ("rope.freq_base", "rope.scale_linear")
_WITHOUT_EFFECT = ("vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon", "use_parallel_residual")
"""Converters have written these, and llama.cpp computes these architectures the same with any value of them."""
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "pooling_type", "attn_logit_softcapping", _CAP), 0),
    "attention.causal": True,
    "rope.scaling.yarn_beta_fast": Rope.beta_fast,
    "rope.scaling.yarn_beta_slow": Rope.beta_slow,
}
_GEMMA_PERIOD, _GEMMA_27B_LAYERS = 6, 62
_ADVICE = "Start from the model's Transformers folder instead."


def architecture_of(config: DecoderConfig) -> str:
    if config.family not in _ARCHITECTURES:
        raise ModelError(f"GGUF has no architecture for the family {config.family!r}")
    return _ARCHITECTURES[config.family]


def read_architecture(values: Mapping[str, Any]) -> str:
    name = Settings("the metadata", values).text(ARCHITECTURE_KEY)
    if name not in _FAMILIES:
        raise ModelError(f"the architecture {name!r:.80} is not one of {', '.join(_FAMILIES)}. {FROM_TORCH}")
    return name


def read_config(
    values: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], divisors: tuple[float, ...]
) -> DecoderConfig:
    """`shapes` are those of the file's tensors, and `divisors` the values of the one named `DIVISORS`."""
    name = read_architecture(values)
    own = {key.removeprefix(f"{name}."): value for key, value in values.items() if key.startswith(f"{name}.")}
    settings = Settings(f"the keys of {name}", own)
    sizes: dict[str, Any] = {field: settings.count(key) for field, key in _SIZES.items()}
    head_size = settings.count(_HEAD_SIZE, sizes["hidden_size"] // sizes["heads"])
    if sizes["layers"] > len(shapes) or head_size > limits.NODES:
        raise settings.error(f"{len(shapes)} tensors cannot be {sizes['layers']} layers with heads of size {head_size}")
    known = (*_READ, *_WITHOUT_EFFECT, *((_PATTERN, _WINDOW_BASE, _CAP) if name == "gemma3" else ()))
    supported = _NEUTRAL | dict.fromkeys(_SAME_AS_HEAD_SIZE, head_size)
    settings.require(_ADVICE, **{key: supported.get(key) for key in own if key not in known})
    if "token_embd.weight" not in shapes:
        raise ModelError("the tensor 'token_embd.weight' is missing")
    config = DecoderConfig(
        _FAMILIES[name],
        vocabulary_size=shapes["token_embd.weight"][0],
        key_value_heads=settings.count(_KEY_HEADS, sizes["heads"]),
        head_size=head_size,
        epsilon=settings.number(_EPSILON),
        rope=_rope(settings, divisors if name == "llama" else ()),
        qkv_bias=name in ("llama", "qwen2") and "blk.0.attn_q.bias" in shapes,
        output_bias=name == "llama" and "blk.0.attn_output.bias" in shapes,
        mlp_bias=name == "llama" and "blk.0.ffn_up.bias" in shapes,
        head_norms=name in ("qwen3", "gemma3"),
        tied="output.weight" not in shapes,
        **sizes,
    )
    if name == "gemma3":
        return _as_gemma(config, settings)
    if 0 < settings.count(_WINDOW, 0, minimum=0) < config.context_length:
        settings.require(_ADVICE, **{_WINDOW: 0})
    return config


def _rope(settings: Settings, divisors: tuple[float, ...]) -> Rope:
    rope = Rope(settings.positive("rope.freq_base", Rope.theta), magnitude=settings.positive(_MAGNITUDE, 1))
    if rope.theta <= 1 or not all(1e-30 < divisor < 1e30 for divisor in divisors):
        raise settings.error(f"expected a rope.freq_base above 1, and positive values in {DIVISORS}")
    rope = replace(rope, divisors=divisors)
    scaling = RopeScaling(settings.choice(_SCALING, ("none", "linear", "yarn"), "linear"))
    factor = settings.number(_FACTOR, settings.number("rope.scale_linear", 0)) or 1.0
    if scaling == RopeScaling.NONE or factor == 1:
        return rope
    rope = replace(rope, scaling=scaling, factor=factor)
    if scaling == RopeScaling.LINEAR:
        return rope
    original = settings.count(_ORIGINAL_LENGTH, settings.count("context_length"))
    return replace(rope, original_length=original, magnitude=rope.magnitude * _yarn_growth(factor))


def _yarn_growth(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _as_gemma(config: DecoderConfig, settings: Settings) -> DecoderConfig:
    if isinstance(settings.values.get(_PATTERN), list):
        slides = settings.each(_PATTERN, Settings.flag)
    else:
        slides = _periodic(config.layers, settings.count(_PATTERN, _GEMMA_PERIOD))
    windows = tuple(settings.count(_WINDOW, 0, minimum=0) * each for each in slides)
    if any(windows) and (config.rope.magnitude != 1 or config.rope.scaling == RopeScaling.YARN):
        raise settings.error(f"YaRN and {_MAGNITUDE} are not supported beside {_WINDOW}. {_ADVICE}")
    return replace(
        config,
        windows=windows if any(windows) else (),
        window_rope=Rope(settings.positive(_WINDOW_BASE, Rope.theta)),
        activation=Activation.GELU_TANH,
        attention_scale=implied_scale(config),
        output_norms=True,
        embedding_scale=math.sqrt(config.hidden_size),
        logit_cap=settings.number(_CAP, 0),
    )


def _periodic(layers: int, period: int) -> tuple[bool, ...]:
    """Whether each layer has a window."""
    return tuple(bool((index + 1) % period) for index in range(layers))


def implied_scale(config: DecoderConfig) -> float:
    """llama.cpp's factor on the scores. It knows the one model that has an unusual one by its depth."""
    is_gemma_27b = architecture_of(config) == "gemma3" and config.layers == _GEMMA_27B_LAYERS
    return max(config.hidden_size // config.heads if is_gemma_27b else config.head_size, 1) ** -0.5


def without_windows(config: DecoderConfig) -> DecoderConfig:
    """llama.cpp has windows only for Gemma. Another decoder is the same without them on texts that fit in one."""
    if architecture_of(config) == "gemma3" or not any(config.windows):
        return config
    return replace(config, windows=(), context_length=min(config.context_length, *filter(None, config.windows)))


def config_values(config: DecoderConfig) -> dict[str, Any]:
    """The keys of a decoder that came from another format."""
    name, rope = architecture_of(config), config.rope
    own = {key: getattr(config, field) for field, key in _SIZES.items()}
    own |= dict.fromkeys((_HEAD_SIZE, *_SAME_AS_HEAD_SIZE), config.head_size)
    own |= {_KEY_HEADS: config.key_value_heads, "vocab_size": config.vocabulary_size}
    own |= {_EPSILON: float(config.epsilon), "rope.freq_base": float(rope.theta)}
    magnitude = rope.magnitude
    if rope.scaling in (RopeScaling.LINEAR, RopeScaling.YARN):
        own |= {_SCALING: rope.scaling.value, _FACTOR: float(rope.factor)}
    if rope.scaling == RopeScaling.YARN:
        own[_ORIGINAL_LENGTH], magnitude = rope.original_length, magnitude / _yarn_growth(rope.factor)
    if not math.isclose(magnitude, 1):
        own[_MAGNITUDE] = float(magnitude)
    if name == "gemma3" and any(config.windows):
        own |= {_WINDOW: max(config.windows), _WINDOW_BASE: float((config.window_rope or rope).theta)}
        if tuple(map(bool, config.windows)) != _periodic(config.layers, _GEMMA_PERIOD):
            own[_PATTERN] = (*config.windows, 0).index(0) + 1
    if name == "gemma3" and config.logit_cap:
        own[_CAP] = float(config.logit_cap)
    return {ARCHITECTURE_KEY: name} | {f"{name}.{key}": value for key, value in own.items()}


def require_same_decoder(ours: DecoderConfig, theirs: DecoderConfig) -> None:
    """Refuse a decoder that llama.cpp would run as another: `theirs`."""
    expected, found = _effects(ours), _effects(theirs)
    if different := [name for name in expected if not _agree(expected[name], found[name])]:
        reasons = (f"{name}={expected[name]!s:.80}, where it would use {found[name]!s:.80}" for name in different)
        raise ModelError(f"llama.cpp cannot run this decoder with {checks.first_few(reasons, 3)}")


def _effects(config: DecoderConfig) -> dict[str, Any]:
    """The settings that decide the logits."""
    effects = {field.name: getattr(config, field.name) for field in fields(config)}
    for name in ("family", "attention_dropout", "padding_id", "norm_offset", "rope", "window_rope"):
        del effects[name]
    effects["attention_scale"] = config.attention_scale or config.head_size**-0.5
    window_rope = config.window_rope if config.window_rope and any(config.windows) else config.rope
    for name, rope in {"rope": config.rope, "window_rope": window_rope}.items():
        effects[f"{name}.changes_with_length"] = rope.scaling == RopeScaling.DYNAMIC or bool(rope.long_divisors)
        effects[f"{name}.frequencies"] = rope.frequencies(config.head_size // 2)
        effects[f"{name}.magnitude"] = rope.magnitude
    return effects


def _agree(first: Any, second: Any) -> bool:
    return np.allclose(first, second, rtol=1e-6, atol=0) if isinstance(first, float | np.ndarray) else first == second
