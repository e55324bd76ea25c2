"""MindSpore Lite's `.ms` files."""

from mstrain.formats.ms.reader import read

__all__ = ["read"]
