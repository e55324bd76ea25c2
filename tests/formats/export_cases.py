"""ONNX models that a writer must take apart or keep general, with ONNX Runtime as the judge of each export."""

from typing import NamedTuple

import numpy as np

import mstrain
from tests.formats.onnx.files import model_of, normal, run_onnxruntime


class Case(NamedTuple):
    text: str
    batches: list
    tensors: dict

    def model(self):
        return mstrain.Model.load(self._proto())

    def expected(self, arrays):
        return run_onnxruntime(self._proto(), *arrays)

    def _proto(self):
        return model_of(self.text, 19, **self.tensors).SerializeToString()


def window(op, options, dims, **tensors):
    """One node on an input of the declared `dims`."""
    shape = (3, 4, 7, 6, 5)[: dims.count(",") + 1]
    text = f"""(float[{dims}] x) => (float[{", ".join("?" * len(shape))}] y) {{
        y = {op} <{options}> ({", ".join(["x", *tensors])}) }}"""
    return Case(text, [(normal(*shape) - 1,)], tensors)


def recurrent(op, gates, options, *, steps=5, lengths=False, peepholes=False):
    sides = 1 + ("bidirectional" in options)
    shapes = {"w": (gates * 3, 2), "r": (gates * 3, 3), "b": (gates * 6,)} | ({"p": (9,)} if peepholes else {})
    inputs = ", ".join(["x, w, r, b", "n" if lengths else "", *(["", "", "p"] if peepholes else [])])
    text = f"""(float[{steps}, N, 2] x{", int32[N] n" if lengths else ""}) => (float[?, ?, N, 3] y, float[?, N, 3] h) {{
        y, h = {op} <hidden_size = 3, {options}> ({inputs.rstrip(", ")}) }}"""
    arrays = (normal(5, 3, 2), np.int32([5, 2, 4]))[: 1 + lengths]
    return Case(text, [arrays], {name: normal(sides, *shape) for name, shape in shapes.items()})


UNEVEN = "pads = [1, 0, 1, 2, 1, 0], strides = [2, 1, 2], dilations = [2, 1, 1]"
POOL = "kernel_shape = [3, 2, 2], strides = [2, 2, 1], pads = [1, 0, 1, 1, 1, 0]"
FIXED, DYNAMIC = "N, 4, 7, 6, 5", "N, 4, D, H, W"

WINDOWS = {
    "conv 3d": window("Conv", f"{UNEVEN}, group = 2", FIXED, w=normal(6, 2, 3, 2, 3), b=normal(6)),
    "same conv 3d": window("Conv", 'auto_pad = "SAME_UPPER"', DYNAMIC, w=normal(3, 4, 2, 3, 1)),
    "transposed conv 3d": window(
        "ConvTranspose", f"{UNEVEN}, output_padding = [1, 0, 0]", DYNAMIC, w=normal(4, 3, 3, 2, 3), b=normal(3)
    ),
    "max pool 3d": window("MaxPool", POOL, FIXED),
    "average pool 3d": window("AveragePool", POOL, DYNAMIC),
    "ceil pool 3d": window("AveragePool", f"{POOL}, ceil_mode = 1, count_include_pad = 1", FIXED),
    "dilated max pool": window(
        "MaxPool", "kernel_shape = [3, 2], dilations = [2, 3], pads = [1, 1, 1, 1]", "N, 4, H, W"
    ),
    "dilated average pool": window(
        "AveragePool", "kernel_shape = [3], dilations = [2], pads = [1, 1], strides = [2]", "N, 4, 7"
    ),
}

RECURRENT = {
    "peepholes": recurrent("LSTM", 4, 'direction = "bidirectional"', lengths=True, peepholes=True),
    "coupled gates": recurrent("LSTM", 4, "input_forget = 1, clip = 0.5"),
    "clipped gru": recurrent("GRU", 3, 'clip = 0.7, direction = "reverse"', lengths=True),
    "scaled rnn": recurrent(
        "RNN", 1, 'activations = ["ScaledTanh"], activation_alpha = [2.0], activation_beta = [0.3]'
    ),
    "affine rnn": recurrent("RNN", 1, 'activations = ["Affine"], activation_alpha = [0.3], activation_beta = [0.1]'),
}

SIZES = {
    "padded to a multiple": Case(
        """(float[N, 1, H, W] x) => (float[N, 1, A, B] y) {
            shape = Shape (x)
            negated = Neg (shape)
            missing = Mod (negated, steps)
            pads = Concat <axis = 0> (none, missing)
            y = Pad (x, pads) }""",
        [(normal(2, 1, 5, 3),), (normal(1, 1, 8, 6),)],
        {"steps": [1, 1, 4, 4], "none": [0] * 4},
    ),
    "last steps": Case(
        """(float[N, T] x) => (float[N, S] y) {
            kept = Slice (x, start, end, one)
            length = Shape <start = 1> (kept)
            count = Cast <to = 1> (length)
            y = Div (kept, count) }""",
        [(normal(2, 10),), (normal(1, 70),)],
        {"start": [-64], "end": [2**31 - 1], "one": [1]},
    ),
    "first steps": Case(
        """(float[N, T] x) => (float[N, S] y) {
            kept = Slice (x, zero, end, one)
            before = Shape <start = 1> (x)
            after = Shape <start = 1> (kept)
            dropped = Sub (before, after)
            count = Cast <to = 1> (dropped)
            y = Add (kept, count) }""",
        [(normal(2, 10),), (normal(1, 600),)],
        {"zero": [0], "end": [512], "one": [1]},
    ),
    "first rows": Case(
        """(float[T, 2] x) => (float[S, 2] y) {
            kept = Slice (x, zero, end)
            before = Shape <end = 1> (x)
            after = Shape <end = 1> (kept)
            dropped = Sub (before, after)
            count = Cast <to = 1> (dropped)
            y = Add (kept, count) }""",
        [(normal(10, 2),), (normal(70, 2),)],
        {"zero": [0], "end": [64]},
    ),
    "last rows": Case(
        "(float[T, 2] x) => (float[S, 2] y) { y = Slice (x, start, end) }",
        [(normal(10, 2),), (normal(70, 2),)],
        {"start": [-64], "end": [2**31 - 1]},
    ),
    "share of the rows": Case(
        """(float[T, 2] x) => (float[T, 2] y) {
            rows = Shape <end = 1> (x)
            count = Cast <to = 1> (rows)
            y = Div (x, count) }""",
        [(normal(1, 2),), (normal(5, 2),)],
        {},
    ),
    "two lengths": Case(
        """(float[N, T] a, float[N, S] b) => (float[N, U] y) {
            first = Shape <start = 1> (a)
            second = Shape <start = 1> (b)
            more = Sub (first, second)
            count = Cast <to = 1> (more)
            both = Concat <axis = 1> (a, b)
            y = Add (both, count) }""",
        [(normal(2, 10), normal(2, 4))],
        {},
    ),
    "an empty part": Case(
        """(float[N, 3] x) => (float[N, 3] y) {
            none = Slice (x, zero, zero, one)
            whole = Concat <axis = 1> (x, none)
            y = Neg (whole) }""",
        [(normal(1, 3),), (normal(4, 3),)],
        {"zero": [0], "one": [1]},
    ),
    "two batches": Case(
        """(float[N, 3] a, float[M, 3] b) => (float[N, M] y) {
            products = Gemm <transB = 1> (a, b)
            turned = Transpose (products)
            shape = Shape (products)
            y = Reshape (turned, shape) }""",
        [(normal(2, 3), normal(4, 3))],
        {},
    ),
}

# Each of these is the same at all the small and round sizes that one would try first.
SIZES |= {
    "padded to 512": Case(
        """(float[N, T] x) => (float[N] y) {
            length = Shape <start = 1> (x)
            over = Mod (length, block)
            short = Sub (block, over)
            missing = Mod (short, block)
            pads = Concat <axis = 0> (none, missing)
            padded = Pad (x, pads)
            total = ReduceSum <keepdims = 0> (padded, one)
            cells = Shape <start = 1> (padded)
            count = Cast <to = 1> (cells)
            y = Div (total, count) }""",
        [(normal(2, 16),), (normal(1, 512),), (normal(1, 70_001),)],
        {"block": [512], "none": [0] * 3, "one": [1]},
    ),
    "padded or cut to a length": Case(
        """(float[N, T] x) => (float[N, S] y) {
            length = Shape <start = 1> (x)
            missing = Sub (wanted, length)
            pads = Concat <axis = 0> (none, missing)
            y = Pad (x, pads) }""",
        [(normal(2, 16),), (normal(1, 100_003),)],
        {"wanted": [100_000], "none": [0] * 3},
    ),
    "a branch for long inputs": Case(
        """(float[N, T] x) => (float[N, S] y) {
            length = Shape <start = 1> (x)
            long = Greater (length, limit)
            y = If (long) <
                then_branch = halved () => (float[N, S] a) { a = Slice (x, zero, length, one, two) },
                else_branch = whole () => (float[N, S] b) { b = Neg (x) }> }""",
        [(normal(2, 16),), (normal(1, 100_003),)],
        {"limit": [100_000], "zero": [0], "one": [1], "two": [2]},
    ),
    "resized to twice its size": Case(
        """(float[N, 2, H, W] x) => (float[N, 2, A, B] y) {
            shape = Shape (x)
            sizes = Mul (shape, factors)
            y = Resize <mode = "linear"> (x, , , sizes) }""",
        [(normal(1, 2, 3, 5),), (normal(2, 2, 1, 301),)],
        {"factors": [1, 1, 2, 2]},
    ),
    "indices for some of the rows": Case(
        "(float[N, T, 4] x, int32[N, S, 2] at) => (float[N, S, 2] y) { y = GatherElements <axis = 2> (x, at) }",
        [(normal(1, 5, 4), np.int32([[[0, 3], [2, 2]]])), (normal(1, 1, 4), np.int32([[[1, 0]]]))],
        {},
    ),
}

BRANCHES = {
    "a network for each rate": Case(
        """(float[N, T] x, int32 rate) => (float[N, 1] y) {
            high = Greater (rate, limit)
            y = If (high) <
                then_branch = high_rate () => (float[N, 1] a) { a = MatMul (x, wide) },
                else_branch = low_rate () => (float[N, 1] b) { b = MatMul (x, narrow) }> }""",
        [(normal(2, 8), np.array(16000, "i4")), (normal(3, 4), np.array(8000, "i4"))],
        {"wide": normal(8, 1), "narrow": normal(4, 1), "limit": np.int32(12000)},
    ),
    "nested branches of other shapes": Case(
        """(float[N, T] x, int32 rate) => (float[N, C] y, float[N, T] same) {
            high = Greater (rate, limit)
            y, same = If (high) <
                then_branch = high_rate () => (float[N, C] a, float[N, T] negated) {
                    negated = Neg (x)
                    total = ReduceSum <keepdims = 0> (x)
                    positive = Greater (total, zero)
                    a = If (positive) <
                        then_branch = first () => (float[N, 3] b) { b = MatMul (x, wide) },
                        else_branch = second () => (float[N, 8] c) { c = Tanh (x) }> },
                else_branch = low_rate () => (float[N, 2] d, float[N, T] kept) {
                    kept = Identity (x)
                    d = MatMul (x, narrow) }> }""",
        [(sign * np.abs(normal(2, 8)), np.array(16000, "i4")) for sign in (1, -1)]
        + [(normal(3, 4), np.array(0, "i4"))],
        {"wide": normal(8, 3), "narrow": normal(4, 2), "limit": np.int32(12000), "zero": np.float32(0)},
    ),
}

POWERS = {
    "whole powers": Case(
        "(int32[N] x, int32[N] e) => (int32[N] y) { y = Pow (x, e) }",
        [(np.arange(-20, 20, dtype="i4"), np.arange(40, dtype="i4") % 5)],
        {},
    ),
    "roots of integers": Case(
        "(int32[N] x) => (int32[N] y) { y = Pow (x, e) }", [(np.arange(1, 40, dtype="i4"),)], {"e": np.float32(0.5)}
    ),
}

CASES = WINDOWS | RECURRENT | SIZES | BRANCHES | POWERS
