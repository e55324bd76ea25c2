"""Model files, and the files of tensor data beside them, mapped into memory."""

import mmap
import os
from pathlib import Path
from typing import Any

_MOST_REUSES = 100


class _ReadOnlyMap(mmap.mmap):
    """Its pages can be dropped at any time, since the file has them."""


def map_file(path: Path) -> memoryview:
    """A read-only view of the whole file."""
    with path.open("rb") as file:
        is_empty = not os.fstat(file.fileno()).st_size
        return memoryview(b"" if is_empty else _ReadOnlyMap(file.fileno(), 0, access=mmap.ACCESS_READ))


def drop_pages(view: Any) -> None:
    """If an array or a memoryview shows a file from `map_file`, take that file's pages out of the memory in use."""
    while view is not None and not isinstance(view, _ReadOnlyMap):
        view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
    if view is not None and hasattr(mmap, "MADV_DONTNEED"):
        view.madvise(mmap.MADV_DONTNEED)


class DataFiles:
    """The files of external data in a model's `folder`, which is None for a model that came as bytes.

    Attributes:
        size: The bytes of all the files that have been read from.
    """

    def __init__(self, folder: Path | None) -> None:
        self.size = 0
        self._folder = folder
        self._files: dict[Path, memoryview] = {}
        self._handed_out = 0

    def read(self, location: str, start: int, length: int | None) -> memoryview:
        """A view of `length` bytes of the file at `location`, or with None of all from `start` on.

        Raises:
            ValueError: If the file is missing or outside the folder once links are resolved, or is too short.
        """
        data = self._file(location)
        end = len(data) if length is None else start + length
        if not 0 <= start <= end <= len(data):
            raise ValueError(
                f"the bytes {start} to {end} lie outside its data file {location!r}, which has {len(data)}"
            )
        # Tensors may share bytes, but converting many views of them would take memory without bound.
        self._handed_out += end - start
        if self._handed_out > _MOST_REUSES * self.size:
            raise ValueError(f"the bytes of {location!r} are used more than the limit of {_MOST_REUSES} times")
        return data[start:end]

    def _file(self, location: str) -> memoryview:
        if self._folder is None:
            raise ValueError(f"its data is in the file {location!r}; load the model from its path, not as bytes")
        folder = Path(os.path.realpath(self._folder))
        path = Path(os.path.realpath(folder / location))
        if Path(location).is_absolute() or not path.is_relative_to(folder):
            raise ValueError(f"its data file {location!r} lies outside the model's folder")
        if path not in self._files:
            if not path.is_file():
                raise ValueError(f"its data file {location!r} is missing from {str(self._folder)!r}")
            self._files[path] = map_file(path)
            self.size += len(self._files[path])
        return self._files[path]
