"""The table of writers. Each takes the builder and a node's inputs, adds layers, and returns the blobs of its outputs."""

from typing import Any

from mstrain.formats.decompositions.builder import Unwritable
from mstrain.formats.legalize import WriterTable

WRITERS = WriterTable()
writes = WRITERS.register


def require(holds: Any, what: str) -> None:
    if not holds:
        raise Unwritable(f"Core ML has no layer for {what}")
