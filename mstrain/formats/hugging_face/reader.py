"""Reading a folder of Transformers or sentence-transformers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.errors import ModelError
from mstrain.formats.cutting import cut
from mstrain.formats.hugging_face.assembly import Blueprint
from mstrain.formats.hugging_face.folder import ADAPTER_CONFIG, CONFIG, Folder, open_folder
from mstrain.formats.hugging_face.sentence_modules import TRANSFORMER_SETTINGS, read_modules
from mstrain.formats.hugging_face.settings import Settings
from mstrain.formats.hugging_face.tokenizer_files import fingerprint, read_vocabulary
from mstrain.formats.model_file import ModelFile

METADATA_KEY = "mstrain_metadata"
_BUFFERS = ("position_ids", "token_type_ids", "inv_freq")
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_OLD_NORM_NAME = re.compile(r"LayerNorm\.(gamma|beta)$")


@dataclass(frozen=True)
class SourceFolder:
    """What a model keeps of its folder, to be written as one again.

    Attributes:
        name: Its repository, or its path.
        files: The contents of its files other than weights.
        vocabulary: The `fingerprint` of the vocabulary that was read from them.
        dtypes: The type that each weight had.
        spare: The weights of heads that the graph leaves out, such as BERT's pooler.
    """

    name: str
    blueprint: Blueprint
    files: Mapping[str, bytes]
    vocabulary: int | None
    dtypes: Mapping[str, np.dtype]
    spare: Mapping[str, np.ndarray]

    def __deepcopy__(self, memo: dict[int, Any]) -> "SourceFolder":
        return self  # it never changes


def read(source: str | Path, outputs: Sequence[str] | None = None) -> ModelFile:
    """The model in a folder, or at an "hf://" address."""
    folder = open_folder(source)
    if not folder.path(CONFIG):
        if folder.path(ADAPTER_CONFIG):
            raise ModelError("this is an adapter. Load the model that it was trained on, and call its load_adapter.")
        raise ModelError(f"expected a model's file, or a folder with a {CONFIG} and safetensors")
    settings = folder.settings(CONFIG)
    blueprint = Blueprint(settings, read_modules(folder))
    checkpoint = _checkpoint(folder, blueprint)
    file = blueprint.build(checkpoint)
    spare = _spare_weights(blueprint, checkpoint, file)
    sentences = folder.settings(TRANSFORMER_SETTINGS) if blueprint.modules else Settings(TRANSFORMER_SETTINGS, {})
    vocabulary = read_vocabulary(folder, settings, sentences, blueprint.config.context_length)
    dtypes = {name: checkpoint[name].dtype for name in file.weights}
    file = replace(
        file,
        metadata=dict(settings.section(METADATA_KEY).values) | (_classes(settings) if blueprint.classifier else {}),
        vocabulary=vocabulary,
        source=SourceFolder(folder.name, blueprint, folder.kept, fingerprint(vocabulary), dtypes, spare),
    )
    return file if outputs is None else cut(file, outputs)


def _checkpoint(folder: Folder, blueprint: Blueprint) -> dict[str, np.ndarray]:
    tensors = {
        _OLD_NORM_NAME.sub(lambda old: _OLD_NORM_NAMES[old[0]], name): tensor
        for name, tensor in folder.tensors().items()
    }
    for kind, subfolder, _ in blueprint.modules:
        if kind == "Dense":
            tensors |= {f"{subfolder}.{name}": tensor for name, tensor in folder.tensors(f"{subfolder}/").items()}
    # Of two tied weights, some programs save only the other one.
    table, words = blueprint.table(tensors), f"{blueprint.words}.weight"
    if blueprint.config.tied and table not in tensors and words in tensors:
        tensors[table] = tensors.pop(words)
    return tensors


def _spare_weights(
    blueprint: Blueprint, checkpoint: Mapping[str, np.ndarray], file: ModelFile
) -> dict[str, np.ndarray]:
    """Copies of the unused weights of heads. An unused weight of the network itself shows a wrong configuration."""
    prefix = blueprint.prefix(checkpoint)
    tied = {f"{blueprint.words}.{part}" for part in ("weight", "bias")} if blueprint.config.tied else set()
    unused = [name for name in checkpoint if name not in file.graph.tensors and not name.endswith(_BUFFERS)]
    inner = tuple(prefix + part for part in ("layers.", "encoder.", "transformer.", "embed", "norm."))
    if strays := [name for name in unused if name.startswith(inner)]:
        raise ModelError(f"{CONFIG} has no place for the weights {checks.first_few(map(repr, strays), 5)}")
    return {name: np.array(checkpoint[name]) for name in unused if name not in tied}


def placeholder_classes(count: int) -> list[str]:
    """What Transformers calls classes that have no names."""
    return [f"LABEL_{index}" for index in range(count)]


def _classes(settings: Settings) -> dict[str, list[str]]:
    labels = settings.section("id2label")
    names = [str(labels.values.get(str(index))) for index in range(len(labels.values))]
    if not all(labels.has(str(index)) for index in range(len(names))):
        raise labels.error(f"expected a name for each number from 0 to {len(names) - 1}")
    return {} if names == placeholder_classes(len(names)) else {"classes": names}
