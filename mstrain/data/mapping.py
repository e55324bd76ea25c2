"""Arrays in .npy, .npz and IDX files, mapped into memory rather than read."""

import gzip
import math
import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from mstrain import checks

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ZIP_ENTRY = struct.Struct("<26xHH")
_DAMAGE = (ValueError, EOFError, RuntimeError, struct.error, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error)
_CHUNK = 1 << 20
_BLOCK_CELLS = 1 << 14


def block_rows(width: int) -> int:
    """How many rows to work on at once."""
    return max(1, _BLOCK_CELLS // max(1, width))


def spooled(chunks: Iterable[bytes], dtype: Any, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    """An array that is mapped from an unnamed temporary file. The file is deleted with the array."""
    size, free = math.prod(shape) * np.dtype(dtype).itemsize, shutil.disk_usage(tempfile.gettempdir()).free
    if size > free:
        raise ValueError(
            f"unpacking needs {checks.size_text(size)}, and {tempfile.gettempdir()} has {checks.size_text(free)}"
        )
    with tempfile.TemporaryFile() as file:
        file.writelines(chunks)
        file.flush()
        return _map(file, 0, dtype, shape, order)


def _map(file: IO[bytes], offset: int, dtype: Any, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if offset + size > os.fstat(file.fileno()).st_size:
        raise ValueError(f"it ends before the {shape} values that it announces")
    return np.asarray(np.memmap(file, dtype, "r", offset, shape, order)) if size else np.empty(shape, dtype)


def _unpacked(stream: Any, dtype: np.dtype, shape: tuple[int, ...], order: str = "C") -> np.ndarray:
    def chunks(left: int) -> Iterator[bytes]:
        while chunk := stream.read(min(left, _CHUNK)):
            left -= len(chunk)
            yield chunk
        stream.read(1)  # The checksum is compared at the end of the stream.

    return spooled(chunks(math.prod(shape) * dtype.itemsize), dtype, shape, order)


@contextmanager
def _reading(path: str, kind: str) -> Iterator[IO[bytes]]:
    with open(path, "rb") as file:
        try:
            yield file
        except _DAMAGE as error:
            raise ValueError(f"{path}: cannot read it as {kind}: {error}") from error


def npy_header(stream: IO[bytes]) -> tuple[np.dtype, tuple[int, ...], Any]:
    """The dtype, shape and order of the array that follows in `stream`."""
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(stream) == (1, 0) else formats.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    return dtype, shape, "F" if fortran else "C"


def _require_plain(dtype: np.dtype) -> None:
    if dtype.kind not in "biufSU":
        raise ValueError(f"expected numbers or text, got {dtype}. Pickled objects are never loaded")


def npy(path: str) -> np.ndarray:
    """The array in a .npy file."""
    with _reading(path, "a .npy file"):
        array = np.asarray(np.lib.format.open_memmap(path, "r"))
        _require_plain(array.dtype)
        return array


def npz_names(path: str) -> list[str]:
    """The names of the arrays in a .npz file."""
    with _reading(path, "a .npz file") as file, zipfile.ZipFile(file) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def npz(path: str, name: str) -> np.ndarray:
    """One array of a .npz file."""
    with _reading(path, "a .npz file") as file, zipfile.ZipFile(file) as archive, archive.open(f"{name}.npy") as member:
        entry, header = archive.getinfo(f"{name}.npy"), npy_header(member)
        _require_plain(header[0])
        if entry.compress_type != zipfile.ZIP_STORED:
            return _unpacked(member, *header)
        if member.tell() + math.prod(header[1]) * header[0].itemsize > entry.file_size:
            raise ValueError(f"{name!r} ends before the {header[1]} values that it announces")
        file.seek(entry.header_offset)
        name_and_extra = sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size)))
        return _map(file, file.tell() + name_and_extra + member.tell(), *header)


def idx(path: str) -> np.ndarray:
    """The array in an IDX file, which is gzipped if its name ends in .gz."""
    with _reading(path, "an IDX file") as file:
        stream = gzip.GzipFile(fileobj=file) if path.lower().endswith(".gz") else file
        zeros, code, rank = struct.unpack(">HBB", stream.read(4))
        if zeros or code not in _IDX_TYPES or not rank:
            raise ValueError("it does not start with two zero bytes, a type and a rank")
        dtype, shape = np.dtype(_IDX_TYPES[code]), struct.unpack(f">{rank}I", stream.read(4 * rank))
        return _map(file, file.tell(), dtype, shape) if stream is file else _unpacked(stream, dtype, shape)
