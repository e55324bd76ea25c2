"""From a spec to executables, by way of the cache on disk."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import logging
import pickle
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from mstrain import kernels
from mstrain.graph import Graph
from mstrain.passes.fusion.packing import PACK
from mstrain.passes.quantization.dequantize import part_names
from mstrain.passes.specialize import specialize
from mstrain.passes.split import split
from mstrain.session.programs import disk_cache
from mstrain.session.programs.direct import DirectExecutable
from mstrain.session.programs.executable import Executable
from mstrain.session.programs.fingerprints import Opaque, environment, fingerprint, holds_function
from mstrain.session.programs.lowering import lower
from mstrain.session.programs.spec import ProgramSpec

_log = logging.getLogger(__name__)


class Compiled(NamedTuple):
    """A spec's code. `ahead` computes what depends on frozen variables alone, which `main` takes as inputs.

    Attributes:
        ahead_key: The digest of what `ahead` computes, if it has one.
    """

    ahead: Executable | None
    ahead_key: str | None
    main: Executable | DirectExecutable


def compile_spec(spec: ProgramSpec) -> Compiled:
    """Load the code of `spec` from the cache, or else build it and put it there."""
    lowered = functools.cache(lambda: lower(spec))
    key = _key(spec, lowered)
    if key and (entry := disk_cache.load(key)):
        try:
            ahead, ahead_key, (kind, main) = pickle.loads(entry)
            return Compiled(Executable.restored(*ahead) if ahead else None, ahead_key, kind.restored(*main))
        # The entry is whole and the user's own, but XLA may still refuse it, in ways of its own.
        except Exception as error:
            _log.warning("The compile cache's entry %s does not load, so it is compiled again: %r", key, error)
    with _collecting_afterwards():
        compiled = _build(lowered(), spec)
        lowered.cache_clear()
        if key:
            _save(key, compiled)
    return compiled


def _save(key: str, compiled: Compiled) -> None:
    ahead, ahead_key, main = compiled
    try:
        parts = [ahead.serialized() if ahead else None, ahead_key, (type(main), main.serialized())]
        disk_cache.save(key, pickle.dumps(parts))
    except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
        _log.warning("XLA cannot save a program for the compile cache, so each process compiles it: %r", error)


def _build(graph: Graph, spec: ProgramSpec) -> Compiled:
    ahead, main = split(graph, _not_ahead_of_time(graph, spec))
    if not ahead.outputs:
        return Compiled(None, None, _executable(main))
    key = None
    with contextlib.suppress(Opaque):
        key = fingerprint(kernels.fingerprint(), ahead)
    return Compiled(Executable.of(ahead), key, _executable(main))


def _executable(graph: Graph) -> Executable | DirectExecutable:
    return DirectExecutable.of(graph) if DirectExecutable.serves(graph) else Executable.of(graph)


def _not_ahead_of_time(graph: Graph, spec: ProgramSpec) -> set[str]:
    """The values that change from call to call, and those that would keep a quantised weight expanded."""
    parts = {part for name in spec.graph.variables for part in part_names(name)}
    decoding = (node for node in graph.nodes if node.op != PACK and not parts.isdisjoint(node.reads))
    changing = {*graph.input_names, *(graph.variables - spec.frozen)} - parts
    return changing.union(*(filter(None, node.outputs) for node in decoding))


def _key(spec: ProgramSpec, lowered: Callable[[], Graph]) -> str | None:
    """The spec's digest, so that a hit skips every pass. A user's loss or optimizer is known only once it is lowered."""
    if jax.default_backend() != "cpu":
        return None
    with contextlib.suppress(Opaque):
        return fingerprint(environment(), _with_traceable_functions(spec))
    with contextlib.suppress(Opaque):
        return fingerprint(environment(), lowered(), spec.frozen)
    return None


def _with_traceable_functions(spec: ProgramSpec) -> ProgramSpec:
    """The spec with the types that tracing its metrics needs. A trace of a loss would miss its custom gradients."""
    functions = {name for node in spec.graph.nodes if holds_function(node) for name in node.outputs}
    if not functions:
        return spec
    if spec.trainable and not functions.isdisjoint(spec.graph.ancestors(spec.graph.outputs[:1])):
        raise Opaque("the loss")
    return dataclasses.replace(spec, graph=specialize(spec.graph, spec.shapes))


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """Collect garbage once, at the end: the passes make many objects and few cycles, and each collection visits all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
    gc.collect()
    # Compilers leave many small blocks free all over the heap, which glibc would keep.
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)
