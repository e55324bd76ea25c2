"""Digests of all that decides a compiled program: what it computes, and the software and CPU that it is built for."""

import dataclasses
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from mstrain import kernels
from mstrain.graph import Graph, Node, Quantized
from mstrain.ops.evaluate import apply

_PLAIN = (str, bytes, int, float, type(None), np.generic, np.dtype, type, slice, range)


class Opaque(Exception):
    """Something whose behaviour its contents do not tell, such as a function."""


def _source_digest() -> str:
    package = Path(__file__).parents[2]
    files = sorted(
        path
        for folder in ("graph", "kernels", "ops", "passes", "session")
        for path in (package / folder).rglob("*.py*")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files if "__pycache__" not in path.parts)).hexdigest()


# Taken at import, so that it describes the code that runs, even if the package is upgraded meanwhile.
_SOURCE = _source_digest()


def environment() -> tuple[Any, ...]:
    """What the machine code depends on, besides the graph."""
    versions = sys.version, jax.__version__, jaxlib.__version__, np.__version__, _SOURCE
    try:
        cpu = *kernels.describe_host(), os.cpu_count()
    except kernels.KernelLoadError as error:
        raise Opaque("the processor") from error
    return *versions, *cpu, kernels.fingerprint(), os.environ.get("XLA_FLAGS"), repr(sorted(jax.config.values.items()))


def fingerprint(*things: Any) -> str:
    """A digest of graphs, arrays, plain values, and dataclasses and collections of those.

    Raises:
        Opaque: For anything else. A node of a graph with types may hold a function, which counts as its trace.
    """
    digest = hashlib.sha256()
    for piece in _pieces(things):
        digest.update(piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece)
    return digest.hexdigest()


def holds_function(node: Node) -> bool:
    """Whether a node runs code from outside the graph."""
    values = (
        [*node.attrs.values(), *(value for _, value in node.attrs["attrs"])]
        if node.op == "Gradient"
        else node.attrs.values()
    )
    return any(callable(value) and not isinstance(value, type) for value in values)


def _pieces(thing: Any) -> Iterator[Any]:
    if isinstance(thing, _PLAIN):
        yield f"{thing!r},"
        return
    yield f"{type(thing).__name__}("
    if isinstance(thing, np.ndarray):
        yield f"{thing.dtype}{thing.shape}"
        yield np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
    else:
        for part in _parts(thing):
            yield from _pieces(part)
    yield ")"


def _parts(thing: Any) -> Any:
    if isinstance(thing, Graph):
        nodes = [_traced(thing, node) if holds_function(node) else node for node in thing.nodes]
        tensors = {
            name: _types(tensor) if name in thing.variables else tensor for name, tensor in thing.tensors.items()
        }
        return nodes, thing.inputs, thing.outputs, sorted(tensors.items()), thing.variables, thing.updates
    if isinstance(thing, tuple | list):
        return thing
    if isinstance(thing, Mapping):
        return thing.items()
    if isinstance(thing, Set):
        return sorted(thing)
    if dataclasses.is_dataclass(thing):
        return [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    raise Opaque(type(thing).__name__)


def _types(tensor: Any) -> list[Any]:
    if isinstance(tensor, Quantized):
        return [tensor.encoding, *map(_types, tensor.parts)]
    return [tensor.shape, tensor.dtype]


def _traced(graph: Graph, node: Node) -> tuple[Any, ...]:
    if not graph.types:
        raise Opaque(str(node))
    operands = [jax.ShapeDtypeStruct(*graph.types[name]) if name else None for name in node.inputs]
    text = jax.jit(lambda *inputs: apply(node, inputs), keep_unused=True).lower(*operands).as_text()
    if "callback" in text:  # into this process's Python
        raise Opaque(str(node))
    return node.inputs, node.outputs, text
