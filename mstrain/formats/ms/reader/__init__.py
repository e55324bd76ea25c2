"""Reading a `.ms` file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from mstrain.formats.cutting import cut
from mstrain.formats.model_file import ModelFile
from mstrain.formats.ms import wire
from mstrain.formats.ms.reader.dynamic import at_example_sizes
from mstrain.formats.ms.reader.source import SUPPORTED, Source
from mstrain.formats.ms.reader.storage import Storage
from mstrain.formats.ms.reader.translation import Translation
from mstrain.graph.windows import Ints
from mstrain.passes.analysis.trials import common_shape

__all__ = ["SUPPORTED", "read"]


def read(data: bytes | memoryview, folder: Path | None = None, outputs: Sequence[str] | None = None) -> ModelFile:
    """Read an inference or training graph. Its tensors are views of `data`.

    Args:
        folder: Where the model's external data lies, if it came from a file.
        outputs: The tensors to keep, if not the file's own outputs.

    Raises:
        ModelError: If the file is malformed or unsupported, with all its unsupported ops.
    """
    source = Source(wire.decode(data), Storage(len(data), folder), outputs)
    model = _translated(source)
    return model if outputs is None else cut(model, outputs)


def _translated(source: Source) -> ModelFile:
    if source.is_static:
        return Translation(source, 1, 1).model()
    models = at_example_sizes(source)
    # An example's outputs have the shapes that it computed.
    shapes = zip(*([cast(Ints, spec.shape) for spec in model.outputs] for model in models))
    outputs = (spec._replace(shape=common_shape(found, spec.name)) for spec, found in zip(models[0].outputs, shapes))
    return dataclasses.replace(models[0], outputs=tuple(outputs))
