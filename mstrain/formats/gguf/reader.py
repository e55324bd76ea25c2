"""Reading a decoder from a GGUF file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mstrain import checks
from mstrain.errors import ModelError
from mstrain.formats.cutting import cut
from mstrain.formats.gguf.container import ParsedGguf, parse
from mstrain.formats.gguf.decoders import DIVISORS, read_architecture, read_config
from mstrain.formats.gguf.tensor_types import F32
from mstrain.formats.gguf.tokenizer import read_vocabulary
from mstrain.formats.gguf.weights import our_names, read_weight
from mstrain.formats.hugging_face.settings import Settings
from mstrain.formats.language.decoder import decoder_file
from mstrain.formats.model_file import ModelFile, json_entry

METADATA_KEY, TYPE_KEY = "mstrain.metadata", "general.type"


@dataclass(frozen=True)
class SourceGguf:
    """What a model keeps of its GGUF file, to be written as one again.

    Attributes:
        entries: The bytes of each key's value.
        types: The name of each tensor's type, in the file's order.
    """

    entries: Mapping[str, bytes]
    types: Mapping[str, str]

    def __deepcopy__(self, memo: dict[int, Any]) -> "SourceGguf":
        return self  # it never changes


def read(data: memoryview, folder: Path | None = None, outputs: Sequence[str] | None = None) -> ModelFile:
    contents = parse(data)
    values, tensors, settings = contents.values, contents.tensors, Settings("the metadata", contents.values)
    if settings.text(TYPE_KEY, "") == "adapter":
        raise ModelError("this is an adapter. Load the model that it was trained on, and call its load_adapter.")
    if (parts := settings.count("split.count", 1, minimum=0)) > 1:
        raise ModelError(f"this is one of {parts} parts of a model. Join them with `llama-gguf-split --merge`.")
    read_architecture(values)
    config = read_config(values, {name: tensor.shape for name, tensor in tensors.items()}, _divisors(contents))
    vocabulary = read_vocabulary(values, config.context_length)
    if vocabulary.tokenizer and (count := len(values["tokenizer.ggml.tokens"])) > config.vocabulary_size:
        raise ModelError(f"the tokenizer has {count} tokens, and the table of embeddings {config.vocabulary_size}")
    names = our_names(config)
    weights = {name: tensor for name, tensor in tensors.items() if not (name == DIVISORS and config.rope.divisors)}
    _refuse_strays([name for name in weights if name not in names])
    file = decoder_file(config, {names[name]: read_weight(config, name, tensor) for name, tensor in weights.items()})
    _refuse_strays([name for name in weights if names[name] not in file.graph.tensors])
    file = replace(
        file,
        metadata=json_entry({METADATA_KEY: settings.text(METADATA_KEY, "{}")}, METADATA_KEY),
        vocabulary=vocabulary,
        source=SourceGguf(contents.entries, {name: tensor.kind.name for name, tensor in tensors.items()}),
    )
    return file if outputs is None else cut(file, outputs)


def _divisors(contents: ParsedGguf) -> tuple[float, ...]:
    if not (tensor := contents.tensors.get(DIVISORS)):
        return ()
    if tensor.kind is not F32 or len(tensor.shape) > 1 or tensor.shape[0] > 2**16:
        raise ModelError(
            f"the tensor {DIVISORS!r}: expected a short vector of F32, got {tensor.kind.name} {tensor.shape}"
        )
    return tuple(tensor.blocks.tolist())


def _refuse_strays(names: Sequence[str]) -> None:
    if names:
        listed = checks.first_few((f"{name!r:.100}" for name in names), 5)
        raise ModelError(f"the decoder that its keys describe has no place for the tensors {listed}")
