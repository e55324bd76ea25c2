"""ONNX files. Importing this package imports `onnx`."""

from mstrain.formats.onnx.reader import read

__all__ = ["read"]
