"""A reader for each ONNX op, by family. Importing a family registers its readers."""

from mstrain.formats.onnx.readers import (
    arithmetic,
    contrib,
    control,
    layers,
    quantized,
    recurrent,
    sampling,
    sequences,
    shapes,
)

__all__ = ["arithmetic", "contrib", "control", "layers", "quantized", "recurrent", "sampling", "sequences", "shapes"]
