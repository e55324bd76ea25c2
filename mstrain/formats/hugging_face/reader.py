"""Reading a folder of Transformers."""

from collections.abc import Sequence
from pathlib import Path

from mstrain.errors import ModelError
from mstrain.formats.cutting import cut
from mstrain.formats.hugging_face.decoders import DECODERS, read_decoder_config
from mstrain.formats.hugging_face.folder import open_folder
from mstrain.formats.hugging_face.settings import FROM_TORCH
from mstrain.formats.hugging_face.tokenizer_files import read_vocabulary
from mstrain.formats.language.decoder import decoder_file
from mstrain.formats.model_file import ModelFile

CONFIG = "config.json"


def read(source: str | Path, outputs: Sequence[str] | None = None) -> ModelFile:
    folder = open_folder(source)
    if not folder.path(CONFIG):
        raise ModelError(f"expected a model's file, or a folder with a {CONFIG} and safetensors")
    settings = folder.settings(CONFIG)
    if (family := settings.text("model_type")) not in DECODERS:
        raise ModelError(f"the model_type {family!r:.80} is not one of {', '.join(DECODERS)}. {FROM_TORCH}")
    config = read_decoder_config(settings, family)
    vocabulary = read_vocabulary(folder, settings, config.context_length)
    file = decoder_file(config, folder.tensors(), vocabulary=vocabulary)
    return file if outputs is None else cut(file, outputs)
