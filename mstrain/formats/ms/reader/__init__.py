"""Reading a `.ms` file."""

from collections.abc import Sequence
from pathlib import Path

from mstrain.formats.cutting import cut
from mstrain.formats.model_file import ModelFile
from mstrain.formats.ms import wire
from mstrain.formats.ms.reader.source import SUPPORTED, FileGraph
from mstrain.formats.ms.reader.storage import Storage
from mstrain.formats.ms.reader.translation import FileReader

__all__ = ["SUPPORTED", "read"]


def read(data: bytes | memoryview, folder: Path | None = None, outputs: Sequence[str] | None = None) -> ModelFile:
    """Read an inference or training graph. Its tensors are views of `data`.

    Args:
        folder: Where the model's external data lies, if it came from a file.
        outputs: The tensors to keep, if not the file's own outputs.

    Raises:
        ModelError: If the file is malformed or unsupported, with all its unsupported ops.
    """
    source = FileGraph(wire.decode(data), Storage(len(data), folder), outputs)
    model = FileReader(source).model()
    return model if outputs is None else cut(model, outputs)
