"""The table of writers. Each takes the builder and a node's inputs, adds layers, and returns the blobs of its outputs."""

from typing import Any

from mstrain.formats.decompositions.builder import Unwritable
from mstrain.formats.decompositions.layouts import Layouts
from mstrain.formats.legalize import WriterTable
from mstrain.graph.enums import FilterLayout, Layout

MOST_AXES = 5
_PLANAR = ("Conv", "ConvTranspose", "MaxPool", "AvgPool", "LRN")
WRITERS = WriterTable(Layouts(Layout.CHANNELS_FIRST, FilterLayout.OIS, _PLANAR), MOST_AXES)
writes = WRITERS.register


def require(holds: Any, what: str) -> None:
    if not holds:
        raise Unwritable(f"Core ML has no layer for {what}")
