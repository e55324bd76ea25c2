"""The routines that are loaded in this process, and how long they stay."""

import contextlib
import contextvars
import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping

from mstrain.kernels.codegen.code import ENTRY
from mstrain.kernels.codegen.compiler import Library, compile_module
from mstrain.kernels.runtime.process import runtime
from mstrain.kernels.target import Target

_RUNTIME = "runtime"
_RECENT_LIMIT = 1024  # routines kept although nothing holds them, for the next model of the same shapes


class KernelSet:
    """The routines that compiled functions call. They stay loaded as long as this object lives.

    Attributes:
        workspace_bytes: The largest workspace that one of the functions takes, beside XLA's own buffers.
    """

    def __init__(self) -> None:
        self.workspace_bytes = 0
        self._routines: dict[int, Library] = {}
        with _lock:
            _sets.add(self)
        weakref.finalize(self, _free_workspace).atexit = False

    def object_code(self) -> dict[str, bytes]:
        """Return the machine code by name, for `load_kernels` in a later process on the same `Target`."""
        routines = {f"{key:016x}": routine.object_code for key, routine in self._routines.items()}
        return {_RUNTIME: runtime().object_code, **routines} if routines else {}


def _free_workspace() -> None:
    if _loaded:
        runtime().free_workspace()


_lock = threading.RLock()
_loaded: OrderedDict[int, Library] = OrderedDict()  # least recently used first
_withdrawn: list[Library] = []
_sets: weakref.WeakSet[KernelSet] = weakref.WeakSet()
_recording = contextvars.ContextVar("recording", default=KernelSet())  # noqa: B039 - the set that lives for ever


@contextlib.contextmanager
def recording() -> Iterator[KernelSet]:
    """Collect the kernels of the functions that JAX lowers inside the block.

    Keep the set as long as the compiled functions. Kernels that are lowered outside any such block are never freed.
    """
    kernels = KernelSet()
    token = _recording.set(kernels)
    try:
        yield kernels
    finally:
        _recording.reset(token)


def load_kernels(object_code: Mapping[str, bytes]) -> KernelSet:
    """Load what `KernelSet.object_code` returned. This is machine code: it must come from a trusted place."""
    kernels = KernelSet()
    with _lock:
        for name, code in object_code.items():
            if name == _RUNTIME:
                runtime(code)
                continue
            key = int(name, 16)
            _hold(kernels, key, _loaded.get(key) or Library(code, ENTRY))
    return kernels


def require_routine(module: str, target: Target) -> int:
    """Return the key of a routine, which is compiled and loaded unless it already is."""
    digest = hashlib.sha256(f"{target.cpu} {target.features} {module}".encode()).digest()
    key = int.from_bytes(digest[:8]) >> 1
    with _lock:
        _hold(_recording.get(), key, _loaded.get(key) or Library(compile_module(module, target), ENTRY))
    return key


def note_workspace(size: int) -> None:
    """Record that the function being lowered takes `size` bytes of workspace."""
    kernels = _recording.get()
    kernels.workspace_bytes = max(kernels.workspace_bytes, size)


def _hold(kernels: KernelSet, key: int, routine: Library) -> None:
    runtime().set_routine(key, routine.addresses[ENTRY])
    kernels._routines[key] = _loaded[key] = routine
    _loaded.move_to_end(key)
    if len(_loaded) > _RECENT_LIMIT:
        _unload_unused()


def _unload_unused() -> None:
    unused = _loaded.keys() - set().union(*(kernels._routines for kernels in _sets))
    for key in [key for key in _loaded if key in unused][: max(0, len(unused) - _RECENT_LIMIT)]:
        runtime().set_routine(key, 0)
        _withdrawn.append(_loaded.pop(key))
    if runtime().is_idle():
        _withdrawn.clear()
