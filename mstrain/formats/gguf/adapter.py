"""LoRA adapters as llama.cpp's `--lora` takes them."""

from pathlib import Path

import numpy as np

from mstrain import checks
from mstrain.errors import ModelError
from mstrain.files import PathLike
from mstrain.formats.adapter_file import AdapterFile
from mstrain.formats.gguf.container import encoded, parse, write_file
from mstrain.formats.gguf.decoders import ARCHITECTURE_KEY, architecture_of
from mstrain.formats.gguf.reader import TYPE_KEY
from mstrain.formats.gguf.tensor_types import F32
from mstrain.formats.gguf.weights import our_names, pending_weight, read_weight
from mstrain.formats.gguf.writer import decoder_config
from mstrain.formats.hugging_face.settings import Settings
from mstrain.formats.language.decoder import DecoderConfig
from mstrain.formats.mapped import map_file
from mstrain.formats.model_file import ModelFile

_KIND_KEY, _ALPHA_KEY = "adapter.type", "adapter.lora.alpha"
_KNOWN_KEYS = (_KIND_KEY, _ALPHA_KEY, "adapter.lora.task_name", "adapter.lora.prompt_prefix")
_SUFFIXES = (".lora_a", ".lora_b")


def _layers(config: DecoderConfig) -> dict[str, str]:
    """By the name in GGUF of each weight that llama.cpp can adapt as we do, our name of its layer."""
    return {
        theirs: ours.removesuffix(".weight")
        for theirs, ours in our_names(config).items()
        if ours.endswith("_proj.weight") or (ours == "lm_head.weight" and not config.tied)
    }


def write(adapter: AdapterFile, model: ModelFile, path: PathLike) -> tuple[PathLike, ...]:
    config = decoder_config(model)
    names, tensors = {ours: theirs for theirs, ours in _layers(config).items()}, {}
    if adapter.weights:
        raise ModelError(
            f"llama.cpp's adapters cannot hold whole weights, such as {checks.first_few(map(repr, adapter.weights), 3)}. "
            "Export the whole model instead."
        )
    for layer, factors in adapter.factors.items():
        if layer not in names:
            raise ModelError(
                f"llama.cpp cannot adapt {layer!r} alone, since its weight is tied. Export the whole model instead."
            )
        for suffix, factor in zip(_SUFFIXES, factors):
            tensors[names[layer] + suffix] = pending_weight(config, names[layer] + suffix, factor, F32)
    values = {ARCHITECTURE_KEY: architecture_of(config), TYPE_KEY: "adapter", _KIND_KEY: "lora"}
    write_file(
        path, {key: encoded(text) for key, text in values.items()} | {_ALPHA_KEY: encoded(adapter.alpha)}, tensors
    )
    return (path,)


def read(path: PathLike, model: ModelFile) -> AdapterFile:
    config, contents = decoder_config(model), parse(map_file(Path(path)))
    settings = Settings("the metadata", contents.values)
    if settings.text(TYPE_KEY, "") != "adapter":
        raise ModelError("this is no adapter. If it is a whole model, use Model.load.")
    settings.choice(_KIND_KEY, ("lora",))
    if (found := settings.text(ARCHITECTURE_KEY)) != architecture_of(config):
        raise ModelError(f"it is for the architecture {found!r:.80}, and the model's is {architecture_of(config)!r}")
    unknown = [key for key in contents.values if key.startswith("adapter.") and key not in _KNOWN_KEYS]
    settings.require("Only plain LoRA is.", **dict.fromkeys(unknown, False))
    layers, factors = _layers(config), {}
    for name in contents.tensors:
        weight = name.rpartition(".")[0]
        pair = [weight + suffix for suffix in _SUFFIXES]
        if name not in pair or weight not in layers:
            raise ModelError(f"the tensor {name!r:.100} adapts no projection of this model")
        if not all(each in contents.tensors and len(contents.tensors[each].shape) == 2 for each in pair):
            raise ModelError(f"expected the two matrices {pair[0]!r} and {pair[1]!r}")
        if name == pair[0]:
            down, up = (np.array(read_weight(config, each, contents.tensors[each]), np.float32) for each in pair)
            factors[layers[weight]] = down, up
    ranks = sorted({len(down) for down, _ in factors.values()})
    if len(ranks) != 1:
        raise ModelError(f"expected adapters of one rank, got the ranks {ranks}")
    # Without an alpha, llama.cpp does not scale the product.
    return AdapterFile(ranks[0], settings.number(_ALPHA_KEY, 0) or float(ranks[0]), factors)
