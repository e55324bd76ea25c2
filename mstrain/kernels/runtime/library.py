"""The routines that are loaded in this process, and how long they stay."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from mstrain.kernels.codegen.code import ENTRY, Buffer
from mstrain.kernels.codegen.compiler import Library, compile_module
from mstrain.kernels.runtime.description import Description
from mstrain.kernels.runtime.process import runtime
from mstrain.kernels.target import Target

_RUNTIME = "runtime"
_RECENT_LIMIT = 1024  # routines kept although nothing holds them, for the next model of the same shapes


_lock = threading.RLock()
_loaded: OrderedDict[int, Library] = OrderedDict()  # least recently used first
_withdrawn: list[Library] = []
_sets: "weakref.WeakSet[KernelSet]" = weakref.WeakSet()


class Routine(NamedTuple):
    """A phase as the runtime runs it.

    Attributes:
        key: Names its code, by the hash of the text and the target.
        arguments: The buffers and integers that the code is given.
    """

    key: int
    tasks: int
    arguments: Sequence[Buffer | int]


def routines_of(kernel: Description, key_of: Callable[[str], int]) -> list[Routine]:
    """Write a kernel's phases, and give the LLVM module of each to `key_of`."""
    routines: list[Routine] = []
    for phase in kernel.phases:
        if phase.round:  # it differs from the one before only in its first argument
            routines.append(routines[-1]._replace(arguments=[phase.round, *routines[-1].arguments[1:]]))
        else:
            code = phase.generate(kernel.target)
            routines.append(Routine(key_of(code.module()), phase.tasks, code.arguments))
    return routines


class KernelSet:
    """The routines that a compiled step calls. They stay loaded as long as this object lives."""

    def __init__(self, object_code: Mapping[str, bytes] | None = None) -> None:
        """Start with what `object_code()` gave an earlier process. That is machine code, so it must be trusted."""
        self._libraries: dict[int, Library] = {}
        with _lock:
            _sets.add(self)
            for name, code in (object_code or {}).items():
                if name == _RUNTIME:
                    runtime(code)
                else:
                    key = int(name, 16)
                    self._hold(key, _loaded.get(key) or Library(code, ENTRY))
        weakref.finalize(self, _free_workspace).atexit = False

    def compile(self, kernels: Iterable[Description]) -> dict[Description, list[Routine]]:
        """Write the phases of each distinct kernel, and load those that are not loaded yet."""
        return {kernel: routines_of(kernel, partial(self._load, kernel.target)) for kernel in dict.fromkeys(kernels)}

    def object_code(self) -> dict[str, bytes]:
        """Return the machine code by name, for a later process on the same `Target`."""
        routines = {f"{key:016x}": library.object_code for key, library in self._libraries.items()}
        return {_RUNTIME: runtime().object_code, **routines} if routines else {}

    def _load(self, target: Target, text: str) -> int:
        key = int.from_bytes(hashlib.sha256(f"{target.cpu} {target.features} {text}".encode()).digest()[:8]) >> 1
        with _lock:
            self._hold(key, _loaded.get(key) or Library(compile_module(text, target), ENTRY))
        return key

    def _hold(self, key: int, library: Library) -> None:
        runtime().set_routine(key, library.addresses[ENTRY])
        self._libraries[key] = _loaded[key] = library
        _loaded.move_to_end(key)
        if len(_loaded) > _RECENT_LIMIT:
            _unload_unused()


def _free_workspace() -> None:
    if _loaded:
        runtime().free_workspace()


def _unload_unused() -> None:
    unused = _loaded.keys() - set().union(*(kernels._libraries for kernels in _sets))
    for key in [key for key in _loaded if key in unused][: max(0, len(unused) - _RECENT_LIMIT)]:
        runtime().set_routine(key, 0)
        _withdrawn.append(_loaded.pop(key))
    if runtime().is_idle():
        _withdrawn.clear()
