"""The modules that sentence-transformers puts after a Transformer."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from mstrain.errors import ModelError
from mstrain.formats.hugging_face.folder import Folder
from mstrain.formats.hugging_face.settings import FROM_TORCH, Settings
from mstrain.formats.language.layers import LayerBuilder
from mstrain.formats.language.pooling import TokenPooling, add_pooling, add_unit_length
from mstrain.graph.enums import Activation

MODULES, TRANSFORMER_SETTINGS = "modules.json", "sentence_bert_config.json"
EMBEDDING = "sentence_embedding"
_ACTIVATIONS = {
    "Identity": None,
    "Tanh": Activation.TANH,
    "ReLU": Activation.RELU,
    "GELU": Activation.GELU,
    "SiLU": Activation.SWISH,
    "Sigmoid": Activation.SIGMOID,
}
_OLDER_POOLING_KEYS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)


class SentenceModule(NamedTuple):
    """A "Pooling", "Dense" or "Normalize". The names of its weights start with its subfolder and a dot."""

    kind: str
    subfolder: str
    settings: Settings


def read_modules(folder: Folder) -> tuple[SentenceModule, ...]:
    """Those after the Transformer. A folder of Transformers has none."""
    if (text := folder.text(MODULES)) is None:
        return ()
    try:
        entries = Settings(MODULES, {"module": json.loads(text)}).each("module", Settings.section)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ModelError(f"{MODULES} is not valid JSON: {error}") from error
    folder.text("config_sentence_transformers.json")  # Its prompts are for the caller, and exports keep them.
    modules = []
    for index, entry in enumerate(entries):
        name, subfolder = entry.text("type"), entry.text("path", "")
        kind = name.rpartition(".")[2]
        allowed = (("Transformer",), ("Pooling",), ("Dense", "Normalize"))[min(index, 2)]
        if (
            not name.startswith("sentence_transformers.")
            or kind not in allowed
            or (kind == "Transformer" and subfolder)
        ):
            raise ModelError(
                f"{MODULES}: the module {name!r:.200} in {subfolder!r:.200} is not supported. Expected a Transformer "
                f"in the folder itself, a Pooling, and any number of Dense and Normalize. {FROM_TORCH}"
            )
        if index:
            modules.append(SentenceModule(kind, subfolder, folder.settings(f"{subfolder}/config.json")))
    return tuple(modules)


def add_modules(builder: LayerBuilder, modules: Sequence[SentenceModule], x: str, width: int) -> int:
    """Add the modules on the tokens' vectors `x`, up to `EMBEDDING`, and return its width."""
    for kind, subfolder, settings in modules:
        settings.require(module_input_name=EMBEDDING, module_output_name=EMBEDDING, use_residual=False)
        if kind == "Pooling":
            parts = [add_pooling(builder, x, pooling) for pooling in _poolings(settings)]
            x = parts[0] if len(parts) == 1 else builder.add("Concat", *parts, name="pooling", axis=1)
            width *= len(parts)
        elif kind == "Dense":
            outputs = settings.count("out_features")
            x = builder.dense(x, f"{subfolder}.linear", width, outputs, bias=settings.flag("bias", True))
            x, width = _activated(builder, x, settings), outputs
        else:
            x = add_unit_length(builder, x)
    builder.nodes[-1] = builder.nodes[-1].renamed({x: EMBEDDING})
    return width


def _poolings(settings: Settings) -> list[TokenPooling]:
    if not settings.values:
        raise settings.error("it is missing, so it is not known how to pool")
    settings.require(include_prompt=True)
    named = settings.each("pooling_mode", Settings.choice, list(TokenPooling))
    flagged = [kind for kind, key in zip(TokenPooling, _OLDER_POOLING_KEYS) if settings.flag(f"pooling_mode_{key}")]
    return list(map(TokenPooling, named)) or flagged or [TokenPooling.MEAN]


def _activated(builder: LayerBuilder, x: str, settings: Settings) -> str:
    name = settings.text("activation_function", "torch.nn.Tanh")
    if not name.startswith("torch.nn.") or name.rpartition(".")[2] not in _ACTIVATIONS:
        raise settings.error(f"the activation_function {name!r:.200} is not supported. {FROM_TORCH}")
    kind = _ACTIVATIONS[name.rpartition(".")[2]]
    return builder.add("Activation", x, kind=kind) if kind else x
