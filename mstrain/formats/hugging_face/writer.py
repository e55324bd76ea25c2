"""Writing a folder of Transformers or sentence-transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mstrain.errors import ModelError
from mstrain.files import PathLike
from mstrain.formats import WITH_GRAPH, Written
from mstrain.formats.hugging_face.assembly import Blueprint
from mstrain.formats.hugging_face.decoders import decoder_settings
from mstrain.formats.hugging_face.folder import ADAPTER_CONFIG, CONFIG, WEIGHTS, json_bytes, write_folder
from mstrain.formats.hugging_face.reader import METADATA_KEY, SourceFolder, placeholder_classes
from mstrain.formats.hugging_face.sentence_modules import MODULES
from mstrain.formats.hugging_face.settings import Settings
from mstrain.formats.hugging_face.tokenizer_files import TOKENIZER_FILES, fingerprint, vocabulary_files
from mstrain.formats.language.comparison import require_same_network, with_norm_offset
from mstrain.formats.language.decoder import DecoderConfig
from mstrain.formats.language.encoder import EncoderConfig
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Quantized, Stored

_NEW_HEAD = "head"
_DTYPE_KEYS = ("dtype", "torch_dtype")


def write(model: ModelFile, path: PathLike) -> Written:
    source = model.source if isinstance(model.source, SourceFolder) else _described(model)
    if isinstance(model.architecture, DecoderConfig) and source is not model.source:
        model = with_norm_offset(model, getattr(source.blueprint.config, "norm_offset", 0))
    names = checkpoint_names(model)
    weights = {names.get(name, name): model.graph.tensors[name] for name in model.weights}
    tensors = {name: _as_written(tensor, source.dtypes.get(name)) for name, tensor in weights.items()}
    config = _config(model, source, tensors)
    _require_same_network(model, config, source, tensors)
    tensors = _with_word_bias(dict(source.spare) | tensors, source.blueprint)
    contents: dict[str, Any] = {name: data for name, data in source.files.items() if name not in TOKENIZER_FILES}
    contents |= vocabulary_files(
        model.vocabulary, source.files if fingerprint(model.vocabulary) == source.vocabulary else None
    )
    for kind, subfolder, _ in source.blueprint.modules:
        if kind == "Dense":
            own = [name for name in tensors if name.startswith(f"{subfolder}.")]
            contents[f"{subfolder}/{WEIGHTS}"] = {name.removeprefix(f"{subfolder}."): tensors.pop(name) for name in own}
    contents |= {WEIGHTS: tensors, CONFIG: json_bytes(config)}
    return Written(write_folder(Path(path), contents, misleading=(MODULES, ADAPTER_CONFIG, *TOKENIZER_FILES)))


def checkpoint_names(model: ModelFile) -> dict[str, str]:
    """The source's names for the weights of the layer that `replace_head` put in the place of its classifier."""
    classifier = model.source.blueprint.classifier if isinstance(model.source, SourceFolder) else ""
    if not classifier or f"{classifier}.weight" in model.graph.tensors:
        return {}
    return {f"{_NEW_HEAD}.{part}": f"{classifier}.{part}" for part in ("weight", "bias")}


def _described(model: ModelFile) -> SourceFolder:
    """The folder of a decoder that came from another format."""
    if not isinstance(model.architecture, DecoderConfig):
        raise ModelError(
            f"a folder can hold only a model that was loaded from one, or a language model from GGUF. "
            f"Give the path a suffix: {WITH_GRAPH}."
        )
    config, vocabulary = decoder_settings(model.architecture), model.vocabulary
    first = vocabulary.special_tokens.get("bos_token")
    config["bos_token_id"] = vocabulary.tokenizer.token_to_id(first) if vocabulary.tokenizer and first else None
    config["eos_token_id"] = list(vocabulary.end_ids) or None
    return SourceFolder("", Blueprint(Settings(CONFIG, config)), {}, None, {}, {})


def _as_written(tensor: Stored, dtype: np.dtype | None) -> np.ndarray:
    """In the source's type, unless that would round it."""
    if isinstance(tensor, Quantized) and not tensor.has_levels:
        return tensor.values
    values = np.asarray(tensor)
    if dtype is None or values.dtype != np.float32:
        return values
    with np.errstate(over="ignore"):
        converted = values.astype(dtype, copy=False)
    return converted if np.array_equal(converted.astype(np.float32, copy=False), values) else values


def _config(model: ModelFile, source: SourceFolder, tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    blueprint, metadata = source.blueprint, dict(model.metadata)
    config = {key: value for key, value in blueprint.settings.values.items() if key != METADATA_KEY}
    if f"{blueprint.words}.weight" in tensors:
        config["tie_word_embeddings"] = False
    # Transformers converts all weights to this type, and 16 bits would round away what fine-tuning changed.
    if any(tensor.dtype != source.dtypes.get(name) for name, tensor in tensors.items()):
        kinds = {tensor.dtype.name for tensor in tensors.values()}
        dtype = kinds.pop() if len(kinds) == 1 else "float32"
        config |= dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS, dtype)
    if (last := tensors.get(f"{blueprint.classifier}.weight")) is not None:
        classes = metadata.pop("classes") if len(metadata.get("classes") or ()) == len(last) else None
        names = list(map(str, classes or placeholder_classes(len(last))))
        config.pop("num_labels", None)
        config["id2label"] = {str(index): name for index, name in enumerate(names)}
        config["label2id"] = {name: index for index, name in enumerate(names)}
    return config | ({METADATA_KEY: metadata} if metadata else {})


def _with_word_bias(tensors: dict[str, np.ndarray], blueprint: Blueprint) -> dict[str, np.ndarray]:
    """Where Transformers unties an encoder's output layer from the table, it also gives it a bias of its own."""
    if not isinstance(blueprint.config, EncoderConfig) or f"{blueprint.words}.weight" not in tensors:
        return tensors
    shared = tensors.get(blueprint.config.names.words_bias)
    return tensors if shared is None else {f"{blueprint.words}.bias": shared} | tensors


def _require_same_network(model: ModelFile, config: dict[str, Any], source: SourceFolder, tensors: Mapping) -> None:
    """A folder holds no graph, so it must give this model's when it is read."""
    try:
        rebuilt = Blueprint(Settings(CONFIG, config), source.blueprint.modules).build(tensors)
        require_same_network(model, rebuilt, checkpoint_names(model))
    except ModelError as error:
        raise ModelError(
            f"the model is no longer the network that its {CONFIG} describes: {error}. "
            f"A file of {WITH_GRAPH} can hold any graph."
        ) from error
