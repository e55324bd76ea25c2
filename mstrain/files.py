"""Writing files so that a crash or a full disk never leaves half of one."""

import errno
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file that takes the place of `path` once it is whole and on disk.

    A link stays, and the file behind it is replaced. A pipe or a device stays too, and is sent the contents.

    Raises:
        OSError: With `path` as its file name. Whatever stood at `path` is untouched.
    """
    try:
        with _renamed_to(path) if _can_be_replaced(path) else _sent_to(path) as file:
            yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


def write_bytes(path: PathLike, data: bytes | bytearray | memoryview) -> None:
    """Replace `path` with `data`, all or nothing."""
    with replacing(path) as file:
        file.write(data)


def _can_be_replaced(path: PathLike) -> bool:
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return True


@contextmanager
def _renamed_to(path: PathLike) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with open(temporary, "xb") as file:
            if target.is_file():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            _sync(file.fileno())
        os.replace(temporary, target)
        _sync_folder(target.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _sent_to(path: PathLike) -> Iterator[BinaryIO]:
    # Writers seek, which a pipe cannot.
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with open(path, "wb", opener=_open_without_waiting) as stream:
            shutil.copyfileobj(file, stream)


def _open_without_waiting(path: str, flags: int) -> int:
    """Opening a pipe that nothing reads would wait for ever."""
    if os.name != "posix":
        return os.open(path, flags)
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:
            raise OSError(error.errno, "Nothing reads from this pipe or device") from error
        raise
    os.set_blocking(descriptor, True)
    return descriptor


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS, that leaves the data in the drive's own cache. Network file systems refuse to go further.
    if os.name == "posix" and hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):
                raise


def _sync_folder(folder: Path) -> None:
    # A rename survives power loss only once its folder is on disk. Windows cannot open a folder.
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
