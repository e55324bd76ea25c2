"""A reader for each ONNX op, by family. Importing a family registers its readers."""

from mstrain.formats.onnx.readers import (  # noqa: F401
    arithmetic,
    classical,
    contrib,
    control,
    decoders,
    fused,
    layers,
    quantized,
    random,
    recurrent,
    sampling,
    sequences,
    shapes,
)
