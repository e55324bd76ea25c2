"""PEFT's folder of LoRA adapters."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from mstrain.errors import ModelError
from mstrain.files import PathLike
from mstrain.formats.adapter_file import AdapterFile
from mstrain.formats.hugging_face.folder import ADAPTER_CONFIG, json_bytes, open_folder, write_folder
from mstrain.formats.hugging_face.reader import SourceFolder
from mstrain.formats.hugging_face.tensor_files import read_tensors
from mstrain.formats.hugging_face.writer import checkpoint_names
from mstrain.formats.model_file import ModelFile

_WEIGHTS = "adapter_model.safetensors"
_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
_PLAIN_LORA: dict[str, Any] = {
    "peft_type": "LORA",
    "use_dora": False,
    "use_qalora": False,
    "lora_bias": False,
    **dict.fromkeys(("rank_pattern", "alpha_pattern", "layer_replication", "trainable_token_indices")),
    **dict.fromkeys(("target_parameters", "alora_invocation_tokens", "arrow_config", "use_bdlora")),
}
_STARTS_FROM_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights`, such as "pissa", also change the weights beneath the adapters."""


def write(adapter: AdapterFile, model: ModelFile, path: PathLike) -> tuple[Path, ...]:
    names = checkpoint_names(model)
    whole = {names.get(name, model.aliases.get(name, name)): tensor for name, tensor in adapter.weights.items()}
    tensors = {_PREFIX + name: tensor for name, tensor in whole.items()}
    for layer, (down, up) in adapter.factors.items():
        tensors[_PREFIX + layer + _DOWN] = down
        tensors[_PREFIX + layer + _UP] = up.reshape(*up.shape, *(1,) * (down.ndim - 2))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if model.architecture else None,
        "base_model_name_or_path": model.source.name if isinstance(model.source, SourceFolder) else None,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": False,
        "inference_mode": True,
        "target_modules": _targets(adapter, model),
        "modules_to_save": sorted({name.rpartition(".")[0] or name for name in whole}) or None,
    }
    return write_folder(Path(path), {ADAPTER_CONFIG: json_bytes(config), _WEIGHTS: tensors})


def _targets(adapter: AdapterFile, model: ModelFile) -> list[str]:
    """Such as "q_proj", where that names just the adapted layers. Only a decoder is known to have no others in PyTorch."""
    kinds = {layer.rpartition(".")[2] for layer in adapter.factors}
    layers = {model.aliases.get(name, name).removesuffix(".weight") for name in model.weights}
    selected = {layer for layer in layers if layer.rpartition(".")[2] in kinds}
    return sorted(kinds) if model.architecture and selected == set(adapter.factors) else list(adapter.factors)


def read(source: PathLike, model: ModelFile) -> AdapterFile:
    folder = open_folder(os.fspath(source))
    if not folder.path(ADAPTER_CONFIG):
        raise ModelError(f"expected a folder with an {ADAPTER_CONFIG}")
    settings = folder.settings(ADAPTER_CONFIG)
    advice = "Merge the adapter with PEFT's merge_and_unload, and load the saved model."
    settings.require(advice, **_PLAIN_LORA)
    if settings.values.get("init_lora_weights") not in _STARTS_FROM_THE_BASE:
        settings.require(advice, init_lora_weights=True)
    rank, alpha = settings.count("r", 8), settings.positive("lora_alpha", 8)
    if not (path := folder.path(_WEIGHTS)):
        raise ModelError(
            f"it has no {_WEIGHTS}. Pickles such as adapter_model.bin are not read, since they can run code."
        )
    tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in read_tensors(path).items()}
    factors = {}
    for layer in [name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)]:
        if layer + _UP not in tensors:
            raise ModelError(f"{_WEIGHTS} lacks {layer + _UP}")
        down, up = tensors.pop(layer + _DOWN), tensors.pop(layer + _UP)
        factors[layer] = down, up.reshape(up.shape[:2]) if set(up.shape[2:]) == {1} else up
    if others := [name for name in tensors if ".lora_" in name]:
        raise ModelError(f"{others[0]} is no adapter of a dense layer or a convolution. {advice}")
    ours = {theirs: name for names in (model.aliases, checkpoint_names(model)) for name, theirs in names.items()}
    whole: dict[str, np.ndarray] = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
    weights = {ours.get(name, name): tensor for name, tensor in whole.items()}
    return AdapterFile(rank, alpha * math.sqrt(rank) if settings.flag("use_rslora") else alpha, factors, weights)
