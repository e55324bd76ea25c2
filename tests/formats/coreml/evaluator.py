"""A NumPy runtime for Core ML's NeuralNetwork, written from the comments in Apple's NeuralNetwork.proto.

It shares no code with the writer, and holds a file to `rules`.

With `halves` it stands for float16 hardware: a layer's inputs, weights and results are rounded, and subnormal numbers are
zero. Only what follows from shapes stays exact, and what is merely moved on its way to an `embeddingND`.
"""

import functools
import itertools
import math
import warnings

import numpy as np
from scipy import special

from tests.formats.coreml import rules

with warnings.catch_warnings():
    # coremltools imports every framework that is installed.
    warnings.simplefilter("ignore")
    from coremltools.proto import Model_pb2

FLOAT32, INT32 = 65568, 131104
MOVING = {"expandDims", "squeeze", "transpose", "sliceStatic", "splitND", "gather", "flattenTo2D", "tile", "copy"}
MOVING |= {"reshapeStatic", "reshapeDynamic", "broadcastToStatic", "embeddingND"}


def parse(data):
    return Model_pb2.Model.FromString(data)


def load(data, halves=False):
    """The function from a model's inputs to its outputs, by name."""
    return functools.partial(predict, parse(data), halves=halves)


def half(values):
    with np.errstate(over="ignore"):
        rounded = np.asarray(values, np.float32).astype(np.float16).astype(np.float32)
    return np.where(np.abs(rounded) < 2.0**-14, 0, rounded)


def _in_halves(params):
    """A copy of a layer's parameters, with its weights and the numbers that it computes with rounded."""
    rounded = type(params)()
    rounded.CopyFrom(params)
    for field, value in rounded.ListFields():
        if field.name in ("alpha", "value", "shift"):
            setattr(rounded, field.name, float(half(value)))
        elif field.name != "data" and getattr(value, "floatValue", None):
            value.floatValue[:] = half(value.floatValue).tolist()
    return rounded


def _run(network, blobs, halves, constants, from_shapes):
    """`constants` and `from_shapes` gain the blobs that follow from no input, and from the inputs' shapes alone."""
    for layer in network.layers:
        kind = layer.WhichOneof("layer")
        params, inputs = getattr(layer, kind), [blobs[name] for name in layer.input]
        if kind == "branch":
            side = params.ifBranch if abs(inputs[0].item()) > 1e-6 else params.elseBranch
            _run(side, blobs, halves, constants, from_shapes)
            continue
        others = set(layer.input) - constants
        is_exact = kind == "getShape" or (bool(others) and others <= from_shapes)
        if is_exact or not others:
            (from_shapes if is_exact else constants).update(layer.output)
        if halves and not is_exact:
            kept = [name in from_shapes or (kind in MOVING and not i) for i, name in enumerate(layer.input)]
            params, inputs = _in_halves(params), [x if keeps else half(x) for x, keeps in zip(inputs, kept)]
        with np.errstate(all="ignore"):
            results = LAYERS[kind](params, *inputs)
        results = [np.asarray(x, np.float32) for x in (results if isinstance(results, list) else [results])]
        rules.check_ranks(layer, inputs, results)
        if halves and not is_exact and kind not in (*MOVING, "loadConstantND", "argMax", "argMin"):
            results[0] = half(results[0])
        blobs.update(zip(layer.output, results, strict=True))


def predict(model, inputs, halves=False):
    rules.check_model(model)
    assert set(inputs) == {feature.name for feature in model.description.input}
    blobs = {feature.name: _checked(feature, inputs[feature.name]) for feature in model.description.input}
    _run(model.neuralNetwork, blobs, halves, set(), set())
    outputs = {}
    for feature in model.description.output:
        array = feature.type.multiArrayType
        assert feature.name not in inputs and tuple(array.shape) in ((), blobs[feature.name].shape)
        outputs[feature.name] = blobs[feature.name].astype({FLOAT32: np.float32, INT32: np.int32}[array.dataType])
    return outputs


def _checked(feature, values):
    array = feature.type.multiArrayType
    assert values.dtype == {FLOAT32: np.float32, INT32: np.int32}[array.dataType]
    if not array.HasField("shapeRange"):
        assert values.shape == tuple(array.shape)
    for shape in (values.shape, array.shape) if array.HasField("shapeRange") else ():
        for size, allowed in zip(shape, array.shapeRange.sizeRanges, strict=True):
            assert allowed.lowerBound <= size and (size <= allowed.upperBound or allowed.upperBound < 0)
    return values.astype(np.float32)


def weights(params, *shape, channels=1):
    assert sum(map(bool, (params.floatValue, params.float16Value, params.rawValue))) == 1
    if not params.rawValue:
        values = np.frombuffer(params.float16Value, "<f2") if params.float16Value else np.array(params.floatValue)
        return values.astype(np.float32).reshape(shape)
    linear = params.quantization.linearQuantization
    assert params.quantization.numberOfBits == 8 and len(linear.scale) == len(linear.bias) in (1, channels)
    rows = np.frombuffer(params.rawValue, np.uint8).reshape(len(linear.scale), -1)
    return (rows * np.array(linear.scale)[:, None] + np.array(linear.bias)[:, None]).astype(np.float32).reshape(shape)


def _bias(p, count):
    if not p.hasBias:
        return np.zeros(count, np.float32)
    assert not (p.weights.floatValue and p.bias.float16Value) and not (p.weights.float16Value and p.bias.floatValue)
    return weights(p.bias, count)


def _edges(amounts):
    return [(edge.startEdgeSize, edge.endEdgeSize) for edge in amounts.borderAmounts] or [(0, 0)] * 2


def _pads(p, sizes, spans):
    if p.HasField("valid"):
        return _edges(p.valid.paddingAmounts)
    assert p.HasField("same")
    totals = [max(0, (math.ceil(n / s) - 1) * s + k - n) for n, s, k in zip(sizes, p.stride, spans)]
    return [(total // 2, total - total // 2)[:: -1 if p.same.asymmetryMode else 1] for total in totals]


def _windows(x, p, fill, dilations=(1, 1)):
    """[N, C, H out, W out, kernel height, kernel width]"""
    spans = [(k - 1) * d + 1 for k, d in zip(p.kernelSize, dilations, strict=True)]
    padded = np.pad(x, [(0, 0), (0, 0), *_pads(p, x.shape[2:], spans)], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    return views[:, :, :: p.stride[0], :: p.stride[1], :: dilations[0], :: dilations[1]]


def convolution(p, x):
    assert x.ndim == 4
    groups, (height, width) = p.nGroups or 1, p.kernelSize
    if p.isDeconvolution:
        assert not p.outputShape and p.kernelChannels == x.shape[1]
        w = weights(p.weights, groups, p.kernelChannels // groups, p.outputChannels // groups, height, width)
        cells = np.einsum("ngihw,giokl->ngohwkl", x.reshape(len(x), groups, -1, *x.shape[2:]), w, optimize=True)
        cells = cells.reshape(len(x), p.outputChannels, *cells.shape[3:])
        (rows, columns), (down, right) = x.shape[2:], p.stride
        y = np.zeros((len(x), p.outputChannels, (rows - 1) * down + height, (columns - 1) * right + width), np.float32)
        for i, j in itertools.product(range(height), range(width)):
            y[:, :, i : i + (rows - 1) * down + 1 : down, j : j + (columns - 1) * right + 1 : right] += cells[..., i, j]
        (top, bottom), (left, far) = _edges(p.valid.paddingAmounts)
        y = y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - far]
    else:
        shape = groups, p.outputChannels // groups, p.kernelChannels, height, width
        w, cells = weights(p.weights, *shape, channels=p.outputChannels), _windows(x, p, 0, p.dilationFactor)
        cells = cells.reshape(len(x), groups, p.kernelChannels, *cells.shape[2:])
        y = np.einsum("ngihwkl,goikl->ngohw", cells, w, optimize=True).reshape(len(x), -1, *cells.shape[3:5])
    return y + _bias(p, p.outputChannels)[:, None, None]


def pooling(p, x):
    assert x.ndim == 4 and not p.globalPooling
    if p.type == p.MAX:
        return _windows(x, p, -np.inf).max((4, 5))
    assert p.type == p.AVERAGE
    counted = _windows(np.ones_like(x), p, not p.avgPoolExcludePadding)
    return _windows(x, p, 0).sum((4, 5)) / counted.sum((4, 5))


def padding(p, x):
    assert x.ndim >= 2
    widths = [(0, 0)] * (x.ndim - 2) + _edges(p.paddingAmounts)
    if p.HasField("constant"):
        return np.pad(x, widths, constant_values=p.constant.value)
    return np.pad(x, widths, {"reflection": "reflect", "replication": "edge"}[p.WhichOneof("PaddingType")])


def activation(params, x):
    kind = params.WhichOneof("NonlinearityType")
    p = getattr(params, kind)
    return {
        "linear": lambda: p.alpha * x + p.beta,
        "ReLU": lambda: np.maximum(x, 0),
        "leakyReLU": lambda: np.where(x >= 0, x, p.alpha * x),
        "tanh": lambda: np.tanh(x),
        "sigmoid": lambda: special.expit(x),
        "sigmoidHard": lambda: np.clip(p.alpha * x + p.beta, 0, 1),
        "ELU": lambda: np.where(x >= 0, x, p.alpha * np.expm1(x)),
        "softsign": lambda: x / (1 + np.abs(x)),
        "softplus": lambda: np.logaddexp(0, x),
    }[kind]()


def gelu(p, x):
    if p.mode == p.EXACT:
        return 0.5 * x * (1 + special.erf(x / math.sqrt(2)))
    assert p.mode == p.TANH_APPROXIMATION
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def unary(p, x):
    return {p.SQRT: np.sqrt, p.EXP: np.exp, p.LOG: np.log, p.ABS: np.abs}[p.type]((p.scale or 1) * x + p.shift)


def batchnorm(p, x):
    assert x.ndim >= 3 and not p.computeMeanVar
    gamma, beta, mean, variance = (weights(item, p.channels, 1, 1) for item in (p.gamma, p.beta, p.mean, p.variance))
    return gamma * (x - mean) / np.sqrt(variance + (p.epsilon or 1e-5)) + beta


def layer_normalization(p, x):
    shape, axes = tuple(p.normalizedShape), tuple(range(-len(p.normalizedShape), 0))
    assert x.shape[-len(shape) :] == shape and p.gamma.floatValue and p.beta.floatValue
    normalized = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + p.eps)
    return weights(p.gamma, *shape) * normalized + weights(p.beta, *shape)


def lrn(p, x):
    squares = np.pad(x * x, [(0, 0), (p.localSize // 2,) * 2, (0, 0), (0, 0)])
    sums = np.lib.stride_tricks.sliding_window_view(squares, p.localSize, 1).sum(-1)
    return x / ((p.k or 1) + p.alpha / p.localSize * sums) ** p.beta


def batched_matmul(p, a, b=None):
    if b is not None:
        assert not p.hasBias and min(a.ndim, b.ndim) >= 2
        return (a.mT if p.transposeA else a) @ (b.mT if p.transposeB else b)
    rows, columns = p.weightMatrixFirstDimension, p.weightMatrixSecondDimension
    return a @ weights(p.weights, columns, rows, channels=columns).T + _bias(p, columns)


def embedding(p, ids):
    assert ids.shape[-1] == 1 and not p.hasBias and 0 <= ids.min() <= ids.max() < p.vocabSize
    return weights(p.weights, p.embeddingSize, p.vocabSize, channels=p.embeddingSize).T[ints(ids[..., 0])]


def _bilinear(x, grids):
    assert x.ndim >= 3
    for axis, grid in zip((-2, -1), grids):
        cells = np.arange(x.shape[axis])
        matrix = np.stack([np.interp(grid, cells, cells == cell) for cell in cells])
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)
    return x


def upsample(p, x):
    if p.mode == p.NN:
        return x.repeat(p.scalingFactor[0], -2).repeat(p.scalingFactor[1], -1)
    if p.linearUpsampleMode == p.ALIGN_CORNERS_TRUE:
        return _bilinear(x, [np.linspace(0, n - 1, n * k) for n, k in zip(x.shape[-2:], p.scalingFactor)])
    assert p.linearUpsampleMode == p.ALIGN_CORNERS_FALSE
    return _bilinear(x, [(np.arange(n * k) + 0.5) / k - 0.5 for n, k in zip(x.shape[-2:], p.scalingFactor)])


def resize_bilinear(p, x):
    ends = {
        p.mode.STRICT_ALIGN_ENDPOINTS_MODE: lambda size, n: size - 1,
        p.mode.UPSAMPLE_MODE: lambda size, n: size - size / n,
    }
    end = ends[p.mode.samplingMethod]
    return _bilinear(x, [np.linspace(0, end(size, n), n) for size, n in zip(x.shape[-2:], p.targetSize, strict=True)])


def slice_static(p, x):
    rows = zip(p.beginIds, p.beginMasks, p.endIds, p.endMasks, p.strides, x.shape, strict=True)
    return x[tuple(slice(None if no_a else a, None if no_b else b, step) for a, no_a, b, no_b, step, _ in rows)]


def split(p, x):
    assert len(p.splitSizes) > 1 and sum(p.splitSizes) == x.shape[p.axis]
    return np.split(x, np.cumsum(p.splitSizes)[:-1], p.axis)


def top_k(p, x):
    order = np.take(np.argsort(x if p.useBottomK else -x, p.axis, stable=True), range(p.K), p.axis)
    return [np.take_along_axis(x, order, p.axis), order]


def cumulative_sum(p, x):
    sums = np.flip(np.flip(x, p.axis).cumsum(p.axis), p.axis) if p.reverse else x.cumsum(p.axis)
    return sums - x if p.excludeFinalSum else sums


def range_dynamic(p, *given):
    end, start, step = [x.item() for x in given] + [None, p.startValue, p.stepSizeValue][len(given) :]
    return np.arange(start, end, step)


def ints(x):
    assert np.array_equal(x, np.round(x))
    return x.astype(int)


def _of_inputs(function):
    return lambda p, *inputs: function(*inputs)


def _comparison(function):
    return lambda p, a, b=None: function(a, p.alpha if b is None else b)


def _reduction(function):
    return lambda p, x: function(x, axis=None if p.reduceAll else tuple(p.axes), keepdims=p.keepDims)


def _arg(function):
    return lambda p, x: np.atleast_1d(function(x, p.axis, keepdims=not p.removeDim))


_PLAIN = {name: getattr(np, name) for name in ("ceil", "floor", "sign", "sin", "cos", "tan", "sinh", "cosh")}
_PLAIN |= {name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")}
_PLAIN |= {
    f"{name}Broadcastable": getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "pow", "where")
}
_PLAIN |= {f"logical{name.title()}": getattr(np, f"logical_{name}") for name in ("not", "and", "or", "xor")}
_PLAIN |= {"erf": special.erf, "maxBroadcastable": np.maximum, "minBroadcastable": np.minimum}
_COMPARISONS = {"equal": np.equal, "notEqual": np.not_equal, "lessThan": np.less, "lessEqual": np.less_equal}
_COMPARISONS |= {"greaterThan": np.greater, "greaterEqual": np.greater_equal}

LAYERS = {
    **{name: _of_inputs(function) for name, function in _PLAIN.items()},
    **{name: _comparison(function) for name, function in _COMPARISONS.items()},
    **{f"reduce{name.title()}": _reduction(getattr(np, name)) for name in ("sum", "mean", "max", "min", "prod")},
    **{f"reduceL{n}": _reduction(functools.partial(np.linalg.vector_norm, ord=n)) for n in (1, 2)},
    **{f.__name__: f for f in (convolution, pooling, padding, activation, gelu, unary, batchnorm, lrn, upsample)},
    "embeddingND": embedding,
    "copy": lambda p, x: x,
    "layerNormalization": layer_normalization,
    "batchedMatmul": batched_matmul,
    "resizeBilinear": resize_bilinear,
    "sliceStatic": slice_static,
    "splitND": split,
    "topK": top_k,
    "cumSum": cumulative_sum,
    "rangeDynamic": range_dynamic,
    "argMax": _arg(np.argmax),
    "argMin": _arg(np.argmin),
    "add": lambda p, x: x + p.alpha,
    "multiply": lambda p, x: x * p.alpha,
    "clip": lambda p, x: np.clip(x, p.minVal, p.maxVal),
    "softmaxND": lambda p, x: special.softmax(x, p.axis),
    "loadConstantND": lambda p: weights(p.data, *p.shape),
    "fillDynamic": lambda p, shape: np.full(ints(shape), p.value),
    "getShape": lambda p, x: np.array(x.shape),
    "reshapeStatic": lambda p, x: x.reshape(p.targetShape),
    "reshapeDynamic": lambda p, x, shape: x.reshape(ints(shape)),
    "reshapeLike": lambda p, x, like: x.reshape(like.shape),
    "rankPreservingReshape": lambda p, x: x.reshape(
        [new or old for new, old in zip(p.targetShape, x.shape, strict=True)]
    ),
    "flattenTo2D": lambda p, x: x.reshape(math.prod(x.shape[: p.axis]), -1),
    "expandDims": lambda p, x: np.expand_dims(x, tuple(p.axes)),
    "squeeze": lambda p, x: np.atleast_1d(x.squeeze(tuple(p.axes))),
    "transpose": lambda p, x: x.transpose(p.axes),
    "concatND": lambda p, first, second, *others: np.concatenate([first, second, *others], p.axis),
    "constantPad": lambda p, x, amounts=None: np.pad(
        x, np.reshape(list(p.padAmounts) if amounts is None else ints(amounts), (x.ndim, 2)), constant_values=p.value
    ),
    "broadcastToStatic": lambda p, x: np.broadcast_to(x, tuple(p.targetShape)),
    "tile": lambda p, x, reps=None: np.tile(x, p.reps if reps is None else ints(reps)),
    "gather": lambda p, x, indices: np.take(x, ints(indices), p.axis),
    "gatherAlongAxis": lambda p, x, indices: np.take_along_axis(x, ints(indices), p.axis),
    "gatherND": lambda p, x, indices: x[tuple(np.moveaxis(ints(indices).astype(np.uint32), -1, 0))],
}


def run_file(path, *inputs, halves=False):
    """The outputs in order, for the inputs in order."""
    model = parse(path.read_bytes())
    kinds = [np.float32 if x.dtype.kind == "f" else np.int32 for x in inputs]
    given = {
        feature.name: np.atleast_1d(x).astype(kind) for feature, x, kind in zip(model.description.input, inputs, kinds)
    }
    return list(predict(model, given, halves).values())
