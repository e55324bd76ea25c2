"""Reaching LLVM only when it is needed, and saying what to do where the kernels cannot be loaded."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class KernelLoadError(RuntimeError):
    """This process cannot generate or load machine code."""


@contextmanager
def explaining_failure(action: str) -> Iterator[None]:
    """Turn a library's failure at `action` into an error that names the way out."""
    try:
        yield
    except (KernelLoadError, MemoryError):
        raise
    except Exception as error:
        raise KernelLoadError(
            f"the CPU kernels cannot be loaded: {action} failed with {type(error).__name__}: {error}\n"
            "Set MSTRAIN_KERNELS=xla to run without them, more slowly."
        ) from error


def llvm() -> Any:
    """llvmlite's binding. It is imported late, so that `MSTRAIN_KERNELS=xla` works where it is broken."""
    with explaining_failure("importing llvmlite"):
        return importlib.import_module("llvmlite.binding")
