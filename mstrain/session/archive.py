"""`.npz` files, written atomically and read without trusting them."""

import io
import math
import os
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from mstrain import files
from mstrain.data.mapping import npy_header
from mstrain.files import PathLike


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray], comment: bytes = b"") -> None:
    """Write an `.npz` file. NumPy passes over the archive's `comment`."""
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_arrays(path: PathLike, most_bytes: int) -> dict[str, np.ndarray]:
    """The arrays of an `.npz` file, each checked against its CRC-32.

    Raises:
        ValueError: If the file is damaged, or holds more than `most_bytes`.
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                if (size := sum(member.file_size for member in members)) > most_bytes:
                    raise ValueError(f"it holds {size} bytes, and at most {most_bytes} can be meant")
                return {member.filename.removesuffix(".npy"): _parse(archive.read(member)) for member in members}
        # `zipfile` and NumPy report damage with all of these.
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, OverflowError) as error:
            raise ValueError(f"{os.fspath(path)} is not a whole .npz file: {error}") from error


def _parse(data: bytes) -> np.ndarray:
    stream = io.BytesIO(data)
    dtype, shape, order = npy_header(stream)
    return np.frombuffer(data, dtype, math.prod(shape), stream.tell()).reshape(shape, order=order)
