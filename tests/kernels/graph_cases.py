"""Generated cases that are small graphs: fused for the kernels, against the same graph through JAX."""

import functools
from unittest import mock

import numpy as np

from mstrain.graph import Builder, TensorSpec
from mstrain.graph.enums import PadMode
from mstrain.ops import OPS, run
from mstrain.ops.kernel_nodes import is_kernel
from mstrain.passes.differentiate import differentiate
from mstrain.passes.driver import run_passes
from mstrain.passes.fusion.unfolding import unfold
from mstrain.passes.specialize import specialize
from mstrain.session.programs.lowering import FUSION
from tests.kernels.cases import CHANNELS, Case, normal, pick
from tests.kernels.scheduled import run_scheduled


def fuse(graph):
    return run_passes(graph, FUSION)


class Sketch(Builder):
    """A graph whose float inputs are random."""

    def __init__(self, rng):
        super().__init__()
        self.rng, self.arrays = rng, {}

    def given(self, array):
        self.arrays[name := self.fresh("given")] = np.asarray(array)
        return name

    def random(self, *shape):
        return self.given(*normal(self.rng, shape))

    def number(self, value):
        return self.constant(np.float32(value))

    def built(self, *outputs, **fields):
        specs = [TensorSpec(name, array.shape, array.dtype) for name, array in self.arrays.items()]
        return specialize(self.graph(specs, outputs, **fields), [spec.shape for spec in specs])

    def gradient_case(self, output, varied, gone=()):
        """The output, and the gradients of its product with something random."""
        varied = varied if self.rng.random() < 0.6 else [pick(self.rng, *varied)]  # as if the others were frozen
        weighted = self.add("Mul", output, self.random(*self.built(output).types[output].shape))
        plain = self.built(output, loss := self.add("Reduce", weighted, kind="sum"))
        graphs = (differentiate(graph, loss, varied)[0] for graph in (plain, unfold(plain, training=True)))
        defined, unfolded = (graph.replace(outputs=(output, *graph.outputs[2:])).pruned() for graph in graphs)
        return self.case(defined, gone, unfolded)

    def case(self, graph, gone, unfolded=None):
        """`gone` are the ops of which fusion must leave nothing to XLA."""
        fused = fuse(unfolded or graph)
        assert not set(gone) & {node.attrs.get("of", node.op) for node in fused.nodes}

        def results(of, arrays, runner=run):
            values = runner(of, dict(zip(self.arrays, arrays)))
            return [values[name] for name in (*of.outputs, *of.updates.values())]

        def by_kernels(target, *arrays, runner=run):
            with mock.patch("mstrain.ops.kernel_ops.calls.current_target", lambda: target):
                return results(fused, arrays, runner)

        label = "; ".join(f"{node.op}{[graph.types[name].shape for name in node.reads]}" for node in graph.nodes)
        scheduled = functools.partial(by_kernels, runner=run_scheduled)
        return Case(by_kernels, lambda *arrays: results(graph, arrays), list(self.arrays.values()), label, scheduled)


def left_to_xla(graph):
    return [node.op for node in graph.nodes if not (is_kernel(node) or OPS[node.op].reshapes)]


def attention_case(rng):
    s, batch, heads = Sketch(rng), pick(rng, 1, 2, 3), pick(rng, 2, 3)
    length, size = pick(rng, 1, 5, 16, 19, 70), pick(rng, 1, 8, 24, 32, 67)
    if pick(rng, False, True):
        sources = parts = [s.random(batch, length, heads * size) for _ in range(3)]
    else:
        sources = [s.random(batch, length, 3 * heads * size)]
        parts = s.add_many("Split", 3, *sources, axis=-1, sizes=(heads * size,) * 3)
    q, k, v = (
        s.add("Transpose", s.add("Reshape", part, shape=(batch, length, heads, size)), perm=perm)
        for part, perm in zip(parts, ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)))
    )
    if pick(rng, False, True):
        scores = s.add("MatMul", *(s.add("Mul", side, s.number(size**-0.25)) for side in (q, k)))
    else:
        scores = s.add("Div", s.add("MatMul", q, k), s.number(size**0.5))
    mask = pick(rng, "none", "padding", "expanded", "causal")
    padding = np.where(np.arange(length) > rng.integers(length, size=(batch, 1, 1, 1)), np.finfo(np.float32).min, 0)
    if mask == "causal":
        scores = s.add("Where", s.given(np.tri(length, dtype=bool)), scores, s.number(-np.inf))
    elif mask != "none":
        shape = (batch, 1, length if mask == "expanded" else 1, length)
        scores = s.add("Add", scores, s.add("Expand", s.given(padding.astype(np.float32)), shape=shape))
    attended = s.add("Transpose", s.add("MatMul", s.add("Softmax", scores), v), perm=(0, 2, 1, 3))
    y = s.add("Reshape", attended, shape=(batch, length, heads * size))
    return s.gradient_case(y, sources, ["MatMul", "Softmax", "SoftmaxGrad", "Where", "Div"])


def blocked_attention_case(rng):
    s, batch, groups, sharing = Sketch(rng), pick(rng, 1, 2, 3), pick(rng, 1, 2, 3), pick(rng, 1, 2, 3)
    length, size, cached = pick(rng, 1, 5, 16, 37, 130), pick(rng, 2, 8, 24, 64, 70), pick(rng, 0, 0, 0, 61)
    keys, width = length + cached, pick(rng, size, size, 19)
    varied = [s.random(batch, *shape) for shape in ((length, groups * sharing, size), (keys, groups, size))]
    varied.append(s.random(batch, keys, groups, width))
    positions, cuts = np.arange(keys), rng.integers(keys + 1, size=(3, batch, 1))
    packed = (positions < cuts[0]) * (1 + (positions >= cuts[1] // 2) + (positions >= cuts[2] // 2))
    segments = pick(rng, None, positions < cuts[0], positions >= cuts[0], packed, rng.integers(-1, 3, (batch, keys)))
    masks = "" if segments is None else s.given(segments.astype(np.int32))
    start = s.given(np.int32(rng.integers(cached + 1))) if cached else ""
    angles = s.random(length, 1, size // 2), s.random(length, 1, size // 2)
    options = {"scale": size**-0.5, "causal": pick(rng, True, True, False), "window": pick(rng, 0, 0, 1, 7, 60)}
    y = s.add("Attention", s.add("Rotary", varied[0], *angles), *varied[1:], masks, start, **options)
    return s.gradient_case(y, varied, ["Attention", "Rotary"])


def long_attention_case(rng):
    """As exporters spell it, with enough tokens to be joined."""
    s, batch, groups, sharing = Sketch(rng), pick(rng, 1, 2), pick(rng, 1, 2), pick(rng, 1, 3)
    length, size, heads = pick(rng, 512, 515), pick(rng, 4, 19), groups * sharing
    keys = length + pick(rng, 0, 0, 9)
    q, *others = varied = [s.random(batch, *shape, size) for shape in ((heads, length), (groups, keys), (groups, keys))]
    copies = (s.add("Expand", s.add("Unsqueeze", x, axes=(2,)), shape=(1, 1, sharing, 1, 1)) for x in others)
    k, v = (s.add("Reshape", x, shape=(batch, heads, keys, size)) for x in copies)
    if pick(rng, False, True):
        sides = q, s.add("Transpose", k, perm=(0, 1, 3, 2))
        scores = s.add("MatMul", *(s.add("Mul", side, s.number(size**-0.25)) for side in sides))
    else:
        scores = s.add("Div", s.add("MatMul", q, k, transpose_b=True), s.number(size**0.5))
    real, causal = np.arange(keys) >= rng.integers(99, size=(batch, 1, 1, 1)), np.tri(length, keys, dtype=bool)
    sees, hidden = pick(rng, None, real, causal, real & causal, real & causal), pick(rng, -1e4, -3.4e38, -np.inf)
    if sees is not None:
        hidden = hidden if hidden < -1e4 or sees.any(-1).all() else -3.4e38  # or rounding would decide the shares
        scores = s.add("Add", scores, s.given(np.where(sees, rng.normal(size=sees.shape), hidden).astype(np.float32)))
    shares = s.add("Softmax", scores)
    if hidden == -np.inf:
        shares = s.add("Where", s.add("IsNaN", shares), s.number(0), shares)
    case = s.gradient_case(y := s.add("MatMul", shares, v), varied)
    assert "Softmax" not in {node.op for node in unfold(s.built(y), training=True).nodes}
    return case


def output_loss_case(rng):
    s, rows = Sketch(rng), pick(rng, (1,), (33,), (3, 50))
    features, classes, transposed = pick(rng, 1, 16, 37, 80), pick(rng, 2, 96, 250, 1003), pick(rng, True, False)
    x = s.given(normal(rng, (*rows, features))[0] * np.float32(pick(rng, 1, 10) * features**-0.5))
    matrix, bias = s.random(*(features, classes)[:: -1 if transposed else 1]), pick(rng, "", s.random(classes))
    labels = np.where(rng.random(rows) < pick(rng, 0, 0.2, 0.2, 0.8, 1), -100, rng.integers(classes, size=rows))
    weights = pick(rng, None, rng.integers(3, size=rows[:1]), rng.random(rows))
    operands = (
        x,
        matrix,
        bias,
        s.given(labels.astype(np.int32)),
        "" if weights is None else s.given(np.float32(weights)),
    )
    options = {"transpose_b": transposed, "smoothing": pick(rng, 0.0, 0.2)}
    loss, *others = s.add_many("OutputLoss", pick(rng, 2, 3), *operands, **options)
    loss = pick(rng, loss, s.add("Mul", loss, s.given(np.float32(0.3))))
    graph, varied = s.built(loss, *others), pick(rng, [], [x], [x], [matrix], [x, matrix, bias])
    return s.case(differentiate(graph, loss, list(filter(None, varied)))[0], ["OutputLoss"])


def rms_norm_case(rng):
    s, shape = Sketch(rng), (pick(rng, 1, 3, 40), pick(rng, 1, 7, 8), pick(rng, *CHANNELS[2:], 384))
    x, scale = s.random(*shape), s.random(shape[-1])
    y = s.add("RMSNorm", x, scale, epsilon=1e-5)
    return s.gradient_case(s.add("Add", y, x), [x, scale], ["RMSNorm", "RMSNormGrad"])


def layer_norm_case(rng):
    s, shape = Sketch(rng), (pick(rng, 1, 3, 40), pick(rng, 1, 7, 8), pick(rng, *CHANNELS[2:], 384))
    axis = pick(rng, -1, -1, 1)
    x, scale, offset = s.given(normal(rng, shape)[0] + 3), s.random(*shape[axis:]), s.random(*shape[axis:])
    y = s.add_many("LayerNorm", 3, x, scale, pick(rng, offset, ""), axis=axis, epsilon=1e-5)[0]
    return s.gradient_case(s.add("Add", y, x), [x, scale, offset], ["LayerNorm", "LayerNormGrad"])


def cross_entropy_case(rng):
    s, shape = Sketch(rng), (*pick(rng, (1,), (33,), (3, 50)), pick(rng, *CHANNELS, 5003))
    logits = s.given(normal(rng, shape)[0] * pick(rng, 1, 30))
    labels = np.where(rng.random(shape[:-1]) < 0.2, -100, rng.integers(shape[-1], size=shape[:-1])).astype(np.int32)
    shares = rng.dirichlet(np.full(shape[-1], 0.1), shape[:-1]).astype(np.float32)
    weights = pick(rng, None, rng.integers(3, size=shape[:1]), rng.random(shape[:-1]))
    operands = (
        logits,
        s.given(pick(rng, labels, shares)),
        "" if weights is None else s.given(weights.astype(np.float32)),
    )
    options = pick(rng, {}, {"smoothing": 0.2}, {"normalised": True}, {"normalised": True, "smoothing": 0.1})
    loss, total = s.add_many("Loss", 2, *operands, kind="cross_entropy", **options)
    graph = s.built(loss, total)
    return s.case(
        pick(rng, graph, differentiate(graph, loss, [logits])[0], differentiate(graph, loss, [logits])[0]),
        ["Loss", "Gradient"],
    )


def ctc_case(rng):
    s, (frames, most), classes = Sketch(rng), pick(rng, (1, 1), (9, 3), (40, 8), (60, 19)), pick(rng, 2, 5, 33)
    logits, counts = s.random(4, frames, classes), np.array([most, 0, 1, most // 2])
    labels = rng.integers(1, classes, (4, most)) * (np.arange(most) < counts[:, None])
    valid = np.arange(frames) < np.array([frames, frames // 2, frames // 2 + 1, frames])[:, None]
    mask = pick(rng, "", s.given(valid.astype(np.float32)), s.given(valid[:, ::-1].astype(np.float32)))
    losses = s.add("CTCLosses", logits, s.given(labels.astype(np.int32)), mask)
    return s.gradient_case(losses, [logits], ["CTCLosses"])


def formula_case(rng):
    """A chain of rearranging, broadcasting and summing nodes, between kernels."""
    s, shape = Sketch(rng), tuple(pick(rng, 1, 2, 3, 16, 21, 37) for _ in range(pick(rng, 2, 3, 3)))
    shape = pick(rng, shape, shape, shape, (3, 2500))
    varied = [s.random(*shape)]
    y = s.add("Softmax", varied[0])
    for _ in range(4):
        shape = s.built(y).types[y].shape
        axis, other = int(rng.integers(len(shape))), [pick(rng, 1, size) for size in shape]
        match pick(rng, "transpose", "slice", "concat", "broadcast", "sum", "gather", "smooth", "kinked"):
            case "transpose":
                y = s.add("Transpose", y, perm=tuple(rng.permutation(len(shape)).tolist()))
            case "slice":
                bounds = pick(rng, (shape[axis] // 3, 1 << 30, 1), (0, 1 << 30, 2), (-1, -(1 << 30), -1))
                y = s.add("Slice", y, axes=(axis,), **dict(zip(("starts", "ends", "steps"), bounds)))
            case "concat":
                y = s.add("Concat", y, s.random(*shape[:axis], 5, *shape[axis + 1 :]), y, axis=axis)
            case "broadcast":
                varied.append(s.random(*other))
                y = s.add(pick(rng, "Add", "Sub", "Mul"), *pick(rng, (y, varied[-1]), (varied[-1], y)))
            case "sum":
                y = s.add("Reduce", y, kind=pick(rng, "sum", "mean"), axes=(axis,), keepdims=True)
            case "gather" if len(shape) > 1:
                y = s.add("Gather", y, s.constant(np.int32(-1)), axis=axis)
            case "kinked":
                varied.append(s.random(*other))
                bounds = pick(rng, s.number(-0.1), ""), pick(rng, s.number(0.2), "")
                y = s.add("Clip", s.add("PRelu", s.add("Sub", y, s.random(*shape)), varied[-1]), *bounds)
            case "smooth":
                positive = s.add("Add", s.add("Pow", y, s.number(2)), s.number(1))
                y = s.add(pick(rng, "Sqrt", "Log", "Reciprocal", "Erf"), positive)
    return s.gradient_case(s.add("LogSoftmax", y), varied)


def update_case(rng, spoiled=None):
    """Dense weights and a table under one optimizer, and a plain assignment. `spoiled` goes into one gradient."""
    s, kind = Sketch(rng), pick(rng, "plain", "momentum", "first", "adam", "adamw")
    flag, rate, updates = lambda: bool(rng.integers(2)), s.given(np.float32(0.1)), {}

    def variable(values):
        return s.constant(np.asarray(values, np.float32), "variable")

    shapes = [(pick(rng, 1, 3, 50), pick(rng, *CHANNELS)) for _ in range(pick(rng, 1, 4))] + [pick(rng, (), (300, 500))]
    rows, width = pick(rng, 5, 200), pick(rng, *CHANNELS)
    ids = s.given(rng.integers(-rows, rows + 2, size=(2, 9)).astype(np.int32))
    gradients = [*(s.random(*shape) for shape in shapes), s.add("SegmentSum", s.random(2, 9, width), ids, count=rows)]
    if spoiled is not None:
        victim = s.arrays[pick(rng, *gradients[:-1])].reshape(-1)
        victim[pick(rng, 0, -1, int(rng.integers(victim.size)))] = spoiled
    sgd = {"nesterov": flag(), "dampening": 0.25 * flag(), "weight_decay": 0.1 * flag()}
    adam, momentum = {"nesterov": flag(), "corrected_epsilon": flag()}, s.number(pick(rng, 0.9, 0.9, 0))
    scalars = [s.number(value) for value in (0.9, 0.99, 1e-3, 0.5, 0.8, 0.3)][
        : 6 if kind == "adamw" else pick(rng, 3, 5)
    ]
    for gradient, shape in zip(gradients, [*shapes, (rows, width)]):
        w, m, v = (variable(values) for values in (rng.normal(size=shape), *rng.random((2, *shape)) * flag()))
        if kind.startswith("adam"):
            state, results = (w, m, v), s.add_many("Adam", 3, w, gradient, rate, m, v, *scalars, **adam)
        else:
            state = (w, m, v)[: 1 + ["plain", "momentum", "first"].index(kind)]
            results = s.add_many("SGD", len(state), w, gradient, rate, *(m, momentum, v)[: 2 * len(state) - 2], **sgd)
        updates.update(zip(state, results))
    updates[variable(np.zeros(7))] = s.random(7)
    accepted = s.add("AllFinite", *gradients)
    updates = {name: s.add("Commit", accepted, value, name) for name, value in updates.items()}
    graph = s.built(s.add("Report", accepted), updates=updates, variables=frozenset(updates))
    return s.case(graph, ["SGD", "Adam", "Commit", "AllFinite", "SegmentSum"])


def look_up_case(rng):
    s, rows = Sketch(rng), pick(rng, 1, 7, 300)
    table = s.random(rows, *pick(rng, (), (pick(rng, *CHANNELS),), (3, 7)))
    ids = s.given(rng.integers(-rows, rows, size=pick(rng, (1,), (4, 100))).astype(np.int32))
    return s.gradient_case(s.add("Gather", table, ids), [table], ["Gather", "SegmentSum"])


def recurrent_case(rng, sizes=CHANNELS):
    s, (kind, gates) = Sketch(rng), pick(rng, ("LSTM", 4), ("LSTM", 4), ("GRU", 3), ("RNN", 1))
    steps, batch, inputs, hidden = pick(rng, 1, 6), pick(rng, 1, 2, 7, 45), pick(rng, 1, 9), pick(rng, *sizes)
    direction = pick(rng, "forward", "reverse", "bidirectional")
    sides, count = 1 + (direction == "bidirectional"), 2 + (kind == "LSTM")
    w, r = (s.given(normal(rng, (sides, gates * hidden, depth))[0] / depth**0.5) for depth in (inputs, hidden))
    bias, *states = (
        pick(rng, s.random(*shape), "")
        for shape in [(sides, 2 * gates * hidden), *[(sides, batch, hidden)] * (count - 1)]
    )
    operands = s.random(steps, batch, inputs), w, r, bias, "", *states
    results = s.add_many(
        kind, count, *operands, direction=direction, **{"linear_before_reset": True} if kind == "GRU" else {}
    )
    y = s.add(
        "Concat", *(s.add("Reshape", name, shape=(-1, hidden)) for name in pick(rng, results, results[:1])), axis=0
    )
    return s.gradient_case(y, list(filter(None, operands)), [kind])


def large_pool_case(rng):
    """Overlapping windows, as in YOLO's spatial pyramid, on values with many ties."""
    s, kind, window = Sketch(rng), pick(rng, "MaxPool", "MaxPool", "AvgPool"), (pick(rng, 5, 9, 13), pick(rng, 4, 9))
    x = s.given(normal(rng, (pick(rng, 1, 3), pick(rng, 6, 20), 11, pick(rng, *CHANNELS)))[0].round())
    y = s.add(kind, x, window=window, strides=(pick(rng, 1, 2), 1), pads="same")
    return s.gradient_case(y, [x], [kind, f"{kind}Grad"])


def narrow_resampling_case(rng):
    """Resize or Pad along axes that at most two floats follow, as in channels-first images."""
    s, after = Sketch(rng), pick(rng, (), (), (2,))
    varied = [s.random(pick(rng, 1, 3), 2, pick(rng, 4, 17), pick(rng, 5, 24), *after)]
    x, kind = s.add("Softmax", *varied), pick(rng, "Resize", "Pad")
    if kind == "Resize":
        attrs = {
            "scales": (pick(rng, 0.5, 2.0), pick(rng, 0.3, 1.7, 8.0)),
            "mode": pick(rng, "nearest", "linear", "cubic"),
        }
    else:
        attrs = {"pads": (1, pick(rng, -2, 3), 2, pick(rng, -1, 2)), "mode": pick(rng, "reflect", "edge")}
    return s.gradient_case(s.add(kind, x, axes=(2, 3), **attrs), varied, [kind, "Gather", "Reduce"])


def image_layer_case(rng):
    """GroupNorm, Resize, Pad or ConvTranspose, between kernels."""
    s, groups, size = Sketch(rng), pick(rng, 1, 3, 4), pick(rng, 3, 8, 23)
    channels, kind = groups * size, pick(rng, "GroupNorm", "Resize", "Pad", "ConvTranspose")
    varied = [s.random(pick(rng, 1, 3), pick(rng, 4, 17), pick(rng, 5, 24), channels)]
    x = s.add("LayerNorm", varied[0], epsilon=1.0)
    if kind == "GroupNorm":
        varied += pick(rng, [], [s.random(channels), s.random(channels)])
        y = s.add(kind, x, *varied[1:] or ("", ""), groups=pick(rng, 0, groups), epsilon=1e-5)
    elif kind == "Resize":
        attrs = {
            "mode": pick(rng, "nearest", "linear", "cubic"),
            "coordinates": pick(rng, "half_pixel", "align_corners"),
        }
        y = s.add(
            kind,
            x,
            axes=(1, 2),
            scales=(pick(rng, 0.5, 2.0), pick(rng, 1.0, 1.7)),
            antialias=pick(rng, False, True),
            **attrs,
        )
    elif kind == "Pad":
        y = s.add(
            kind, x, axes=(1, -2), pads=(pick(rng, -1, 0, 2), 1, 2, pick(rng, -1, 0, 3)), mode=pick(rng, *PadMode)
        )
    else:
        varied += [s.random(3, 2, 5, channels), s.random(5 * groups)]
        attrs = {"strides": (2, 3), "pads": pick(rng, "valid", ((1, 0), (1, 1))), "output_pads": pick(rng, (), (1, 2))}
        y = s.add(kind, x, *varied[1:], groups=groups, **attrs)
    return s.gradient_case(s.add("LayerNorm", y, epsilon=1.0), varied, [kind])


def volume_case(rng):
    s, groups = Sketch(rng), pick(rng, 1, 1, 2)
    x, w = s.random(pick(rng, 1, 2), 9, 6, 7, 3 * groups), s.random(pick(rng, 1, 2, 3), 3, 2, 3, 10 * groups)
    pads = pick(rng, "valid", "same", ((2, 1), (0, 1), (1, 1)))
    y = s.add(
        "Conv", x, w, strides=(pick(rng, 1, 2), 1, 2), dilations=(pick(rng, 1, 2), 1, 1), pads=pads, groups=groups
    )
    attrs = {"window": (2, 3, 2), "strides": (2, 1, 2), "rounding": pick(rng, "floor", "ceil")}
    y = s.add(pick(rng, "MaxPool", "AvgPool"), y, pads=pick(rng, "valid", ((1, 1), (1, 1), (0, 0))), **attrs)
    return s.gradient_case(y, [x, w], ["Conv", "ConvInputGrad", "ConvWeightGrad", "MaxPool", "AvgPool"])


def idle_taps_case(rng):
    """Filters that are wider than their images."""
    s, groups, window = Sketch(rng), pick(rng, 1, 1, 6), (pick(rng, 3, 4, 7), pick(rng, 3, 5))
    x, w = s.random(2, pick(rng, 1, 2, 3), pick(rng, 1, 2, 4), 6), s.random(*window, 6 // groups, 6)
    dilations, strides = (pick(rng, 1, 3, 5), pick(rng, 4, 6)), (pick(rng, 1, 2), pick(rng, 1, 3))
    pads = pick(rng, "same", tuple((taps // 2 * step, taps // 2 * step + 1) for taps, step in zip(window, dilations)))
    y = s.add("Conv", x, w, s.random(6), strides=strides, dilations=dilations, pads=pads, groups=groups)
    return s.gradient_case(y, [x, w], ["Conv", "ConvInputGrad", "ConvWeightGrad", "Slice"])


def dropout_case(rng):
    s = Sketch(rng)
    x, key = s.random(pick(rng, 1, 7, 600), pick(rng, *CHANNELS)), s.given(rng.integers(2**32, size=2, dtype=np.uint32))
    y, _ = s.add_many("DropoutTraining", 2, x, key, rate=pick(rng, 0.1, 0.5, 1.0), stream=pick(rng, 0, 5))
    return s.gradient_case(y, [x], ["DropoutTraining"])


def random_case(rng):
    s = Sketch(rng)
    x, key = s.random(pick(rng, 1, 7, 600), pick(rng, *CHANNELS)), s.given(rng.integers(2**32, size=2, dtype=np.uint32))
    drawn = s.add("RandomDraw", x, key, kind=pick(rng, "normal", "uniform"), stream=pick(rng, 0, 5))
    return s.gradient_case(s.add("Mul", x, drawn), [x], ["RandomDraw"])


GRAPH_FAMILIES = {
    "random": random_case,
    "dropout": dropout_case,
    "recurrent": recurrent_case,
    "large_recurrent": lambda rng: recurrent_case(rng, (100, 131, 530)),
    "large_pool": large_pool_case,
    "image_layer": image_layer_case,
    "narrow_resampling": narrow_resampling_case,
    "volume": volume_case,
    "idle_taps": idle_taps_case,
    "attention": attention_case,
    "blocked_attention": blocked_attention_case,
    "long_attention": long_attention_case,
    "output_loss": output_loss_case,
    "rms_norm": rms_norm_case,
    "layer_norm": layer_norm_case,
    "cross_entropy": cross_entropy_case,
    "ctc": ctc_case,
    "formula": formula_case,
    "update": update_case,
    "look_up": look_up_case,
}
