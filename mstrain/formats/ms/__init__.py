"""MindSpore Lite's `.ms` files."""

from mstrain.formats.ms.reader import read
from mstrain.formats.ms.writer import write

__all__ = ["read", "write"]
