"""ONNX files. Importing this package imports `onnx`."""

from mstrain.formats.onnx.reader import read
from mstrain.formats.onnx.writer import write

__all__ = ["read", "write"]
