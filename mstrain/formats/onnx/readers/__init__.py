"""A reader for each ONNX op, by family. Importing a family registers its readers."""

from mstrain.formats.onnx.readers import arithmetic, layers, shapes

__all__ = ["arithmetic", "layers", "shapes"]
