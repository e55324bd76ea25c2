"""Digests of examples, by which a checkpoint knows its data."""

import os
from collections.abc import Iterable

import numpy as np
import xxhash

from mstrain.data.ragged import Ragged

_BLOCK_BYTES = 1 << 22
_SAMPLE_BYTES = 1 << 16


def of_arrays(arrays: Iterable[np.ndarray | Ragged]) -> str:
    """A digest of the arrays' types, shapes and values, whatever their order in memory."""
    digest = xxhash.xxh3_64()
    for array in (each for part in arrays for each in (part.examples if isinstance(part, Ragged) else (part,))):
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        rows = np.atleast_1d(array)
        count = max(1, _BLOCK_BYTES // max(1, rows[:1].nbytes))
        for start in range(0, len(rows), count):
            digest.update(rows[start : start + count].tobytes())
    return digest.hexdigest()


def of_file(path: str) -> int:
    """A digest of a file's size and of the 64 kB at its middle. Its name and dates may change when it is copied."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(max(0, (size - _SAMPLE_BYTES) // 2))
        return xxhash.xxh3_64_intdigest(file.read(_SAMPLE_BYTES), seed=size)
