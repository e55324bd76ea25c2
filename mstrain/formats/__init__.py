"""Readers and writers. They translate at the edge, and know nothing of sessions."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mstrain import checks
from mstrain.errors import ModelError
from mstrain.files import PathLike
from mstrain.formats.checking import require_file_size
from mstrain.formats.mapped import map_file
from mstrain.formats.model_file import ModelFile

SUFFIXES = {".ms": "ms", ".onnx": "onnx", ".mlmodel": "coreml"}

_HEAD_BYTES = 64
_ONNX_VERSION_TAG = 8
# What users mistake for a model that we read: the offset of its mark, the mark, and what to tell them.
_FOREIGN = (
    (4, b"TFL3", "a TensorFlow Lite model. Convert it to ONNX or .ms first"),
    (4, b"MSL1", "a .ms file in the schema of MindSpore Lite before 1.2. Convert the model again"),
    (4, b"ORTM", "an ONNX Runtime .ort file. Load the .onnx file that it was made from"),
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model itself. Run `git lfs pull`"),
    (
        0,
        b"PK\x03\x04",
        "a zip archive, such as a PyTorch or Keras checkpoint or an .npz file. Export the model to ONNX",
    ),
    *(
        (0, bytes([0x80, protocol]), "a Python pickle, such as a PyTorch checkpoint. Export the model to ONNX")
        for protocol in range(2, 6)
    ),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model. Export the model to ONNX"),
    (0, b"\x1f\x8b", "a gzip archive. Unpack it first"),
    (0, b"GGUF", "a GGUF file, which holds weights without a graph"),
    (8, b'{"', "a safetensors file, which holds weights without a graph. Use Model.from_jax"),
    (0, b"<!DOCTYPE", "a web page, not the model itself. Download it again"),
    (0, b"<!doctype", "a web page, not the model itself. Download it again"),
    (0, b"\x0a\x050.", "a MindIR model. Convert it to .ms with MindSpore Lite's converter"),
    (0, b"\x0a\x011\x12", "a MindIR model. Convert it to .ms with MindSpore Lite's converter"),
)


class Written(NamedTuple):
    """The files that a writer made, and what a user must know of how the model's interface changed."""

    paths: tuple[PathLike, ...]
    notes: tuple[str, ...] = ()


def read(source: PathLike | bytes | bytearray | memoryview, outputs: Sequence[str] | None = None) -> ModelFile:
    """Read a `.ms` or ONNX model, whatever its file is called; with `outputs`, only what computes those tensors."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _read(memoryview(source).cast("B").toreadonly(), None, outputs)
    path = Path(checks.instance("source", source, (str, os.PathLike), "a path or bytes"))
    try:
        return _read(map_file(path), path, outputs)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def _read(data: memoryview, path: Path | None, outputs: Sequence[str] | None) -> ModelFile:
    head, folder = bytes(data[:_HEAD_BYTES]), path.parent if path else None
    if not head:
        raise ModelError("the file is empty")
    require_file_size(len(data))
    if head[4:8] == b"MSL2":
        return importlib.import_module(f"{__name__}.ms").read(data, folder, outputs)
    for offset, mark, description in _FOREIGN:
        if head.startswith(mark, offset):
            raise ModelError(f"this is {description}.")
    # A FlatBuffers file starts with a small offset, which is no protobuf. ONNX's writers start with the IR version.
    if (any(head[:1]) and head[1:4] == bytes(3)) or (path and path.suffix == ".ms" and head[0] != _ONNX_VERSION_TAG):
        raise ModelError(
            f"expected the identifier MSL2 of a .ms file at byte 4, got {head[4:8]!r}. "
            "If MindSpore Lite before 1.2 made this file, convert the model again."
        )
    return importlib.import_module(f"{__name__}.onnx").read(data, folder, outputs)


def format_of(path: PathLike) -> str:
    """The format that the suffix of `path` asks for."""
    return SUFFIXES[checks.choice("path's suffix", Path(path).suffix, SUFFIXES)]


def write(model: ModelFile, path: PathLike) -> Written:
    """Write `model` whole or not at all."""
    target = format_of(path)
    result = importlib.import_module(f"{__name__}.{target}").write(model, path)
    # Only an ONNX model can take two files, and only its interface is always the model's own.
    return Written(tuple(result)) if target == "onnx" else Written((path,), tuple(result))
