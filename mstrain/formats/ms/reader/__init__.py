"""Reading a `.ms` file."""

import contextlib
import dataclasses
from pathlib import Path

from mstrain.errors import ModelError
from mstrain.formats.model_file import ModelFile
from mstrain.formats.ms import wire
from mstrain.formats.ms.examples import SIZES
from mstrain.formats.ms.reader.source import SUPPORTED, Source
from mstrain.formats.ms.reader.storage import Storage
from mstrain.formats.ms.reader.translation import Translation

__all__ = ["SUPPORTED", "read"]


def read(data: bytes | memoryview, folder: Path | None = None) -> ModelFile:
    """Read an inference or training graph. Its tensors are views of `data`.

    Args:
        folder: Where the model's external data lies, if it came from a file.

    Raises:
        ModelError: If the file is malformed or unsupported, with all its unsupported ops.
    """
    source = Source(wire.decode(data), Storage(len(data), folder))
    dynamic = {axis > 0 for spec in source.inputs for axis, size in enumerate(spec.shape) if size is None}
    # Dynamic dimensions are tried at example sizes. Two that work tell which of the outputs' sizes vary.
    by_stretch: dict[int, list[ModelFile]] = {}
    models: list[ModelFile] = []
    failures = []
    for size in SIZES if True in dynamic else (0, 0)[: 1 + len(dynamic)]:
        try:
            attempt = Translation(source, 2 + sum(map(len, by_stretch.values())), size)
            model = attempt.model()
        except ModelError as error:
            failures.append(error)
            continue
        # An example that is too small for a pool leaves pads in it that other sizes do not have.
        by_stretch.setdefault(attempt.r.stretch, []).append(model)
        models = by_stretch[min(by_stretch)]
        if len(models) == 2:
            break
    if not models:
        if not dynamic:
            raise failures[0]
        with contextlib.suppress(ModelError):
            return Translation(source, 1, SIZES[0]).model()
        raise failures[0]
    outputs = tuple(
        spec._replace(shape=tuple(size if size == other else None for size, other in zip(spec.shape, second.shape)))
        for spec, second in zip(models[0].outputs, models[-1].outputs)
    )
    return dataclasses.replace(models[0], outputs=outputs)
