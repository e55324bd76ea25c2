"""Layers as a Core ML model, in coremltools' protobuf classes."""

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.coreml.network import Layer, WeightParams, all_layers
from mstrain.formats.coreml.preparation import Shape
from mstrain.graph import Quantized, limits

METADATA_KEY = "mstrain.metadata"
_ROOM_FOR_LAYERS = 2**24
_FLOAT_VALUE_TAG = b"\x0a"


class Feature(NamedTuple):
    """An input or output. `default` is the shape that an input has unless the caller gives another."""

    name: str
    shape: Shape
    dtype: np.dtype
    default: Sequence[int] = ()


def _model_class() -> Any:
    # On import, coremltools logs a warning for each framework of a version that its converters were not tested with.
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            from coremltools.proto import Model_pb2
    finally:
        logger.setLevel(level)
    return Model_pb2.Model


def serialize(
    layers: Sequence[Layer], inputs: Sequence[Feature], outputs: Sequence[Feature], metadata: Mapping[str, Any]
) -> bytes:
    values = (value for layer in all_layers(layers) for value in layer.params.values())
    tensors = (value.tensor for value in values if isinstance(value, WeightParams))
    if (size := sum(tensor.nbytes for tensor in tensors)) > limits.FILE_BYTES - _ROOM_FOR_LAYERS:
        raise ModelError(f"its weights take {size} bytes, and a Core ML file holds under {limits.FILE_BYTES}")
    model = _model_class()(specificationVersion=5 if any(map(_needs_ios_14, all_layers(layers))) else 4)
    for feature in inputs:
        _describe(model.description.input.add(), feature)
    for feature in outputs:
        _describe(model.description.output.add(), feature)
    if metadata:
        model.description.metadata.userDefined[METADATA_KEY] = json.dumps(metadata)
    _fill_network(model.neuralNetwork, layers)
    return model.SerializeToString(deterministic=True)


def _fill_network(network: Any, layers: Sequence[Layer]) -> None:
    _fill(network, {"arrayInputShapeMapping": "EXACT_ARRAY_MAPPING", "imageInputShapeMapping": "RANK4_IMAGE_MAPPING"})
    for layer in layers:
        if layer.branches:
            choice = network.layers.add(name=layer.name, input=layer.inputs[:1]).branch
            _fill_network(choice.ifBranch, layer.branches[0])
            _fill_network(choice.elseBranch, layer.branches[1])
            continue
        message = network.layers.add(name=layer.name, input=layer.inputs, output=layer.outputs)
        _fill(getattr(message, layer.kind), layer.params)
        if layer.rank:
            rank = {"rank": layer.rank}
            _fill(message, {"inputTensor": [rank] * len(layer.inputs), "outputTensor": [rank] * len(layer.outputs)})


def _needs_ios_14(layer: Layer) -> bool:
    has_computed_repeats = layer.kind == "tile" and len(layer.inputs) == 2
    return layer.kind == "cumSum" or "linearUpsampleMode" in layer.params or has_computed_repeats


def _describe(description: Any, feature: Feature) -> None:
    description.name = feature.name
    array = description.type.multiArrayType
    array.dataType = array.FLOAT32 if feature.dtype.kind == "f" else array.INT32
    if None not in feature.shape:
        array.shape.extend(feature.shape or [1])
    elif feature.default:
        array.shape.extend(feature.default)
        for size in feature.shape:
            array.shapeRange.sizeRanges.add(lowerBound=size or 1, upperBound=size or -1)


def _fill(message: Any, fields: Mapping[str, Any]) -> None:
    message.SetInParent()
    for key, value in fields.items():
        if isinstance(value, WeightParams):
            _fill_weights(getattr(message, key), value)
        elif isinstance(value, Mapping):
            _fill(getattr(message, key), value)
        elif isinstance(value, Sequence) and not isinstance(value, str):
            repeated = getattr(message, key)
            for item in value:
                if isinstance(item, Mapping):
                    _fill(repeated.add(), item)
                else:
                    repeated.append(item)
        else:
            setattr(message, key, value)


def _fill_weights(message: Any, weights: WeightParams) -> None:
    tensor = weights.tensor
    if isinstance(tensor, Quantized):
        # Core ML reads the bytes as unsigned.
        shift = 128 if tensor.values.dtype.kind == "i" else 0
        message.rawValue = (tensor.values.view(np.uint8) ^ shift).tobytes()
        bias = tensor.offset - (tensor.zero_point.astype(np.float64) + shift) * tensor.scale
        linear = {"scale": tensor.scale.ravel().tolist(), "bias": bias.ravel().tolist()}
        _fill(message.quantization, {"numberOfBits": 8, "linearQuantization": linear})
    elif tensor.dtype == np.float16:
        message.float16Value = tensor.astype("<f2", copy=False).tobytes()
    else:
        # A repeated field takes its floats one by one, but is parsed in one copy. Packed, it is framed as bytes are.
        framed = type(message)(float16Value=tensor.astype("<f4", copy=False).tobytes()).SerializeToString()
        message.MergeFromString(_FLOAT_VALUE_TAG + framed[1:])
