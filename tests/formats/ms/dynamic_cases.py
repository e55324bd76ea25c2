"""Exports whose sizes, pads and bounds follow from a dynamic length, with inputs on both sides of each turning point."""

import numpy as np

from tests.formats.export_cases import Case
from tests.formats.onnx.files import normal

END = 2**31 - 1


def padded(mode, pads, *lengths):
    text = f'(float[N, T] x) => (float[N, S] y) {{ y = Pad <mode = "{mode}"> (x, pads) }}'
    return Case(text, [(normal(2, length),) for length in lengths], {"pads": pads})


def sliced_backwards(start, end, step):
    text = "(float[N, T] x) => (float[N, S] y) { y = Slice (x, start, end, one, step) }"
    tensors = {"start": [start], "end": [end], "one": [1], "step": [step]}
    return Case(text, [(normal(2, length),) for length in (5, 40, 701)], tensors)


def branch(name):
    return f"""{name} () => (float[N, 2] {name}_mean) {{
        {name}_padded = Pad <mode = "reflect"> (x, pads)
        {name}_channel = Unsqueeze ({name}_padded, one)
        {name}_frames = Conv <strides = [4]> ({name}_channel, {name}_filter)
        {name}_mean = ReduceMean <keepdims = 0> ({name}_frames, two)
    }}"""


DYNAMIC = {
    "edge pads": padded("edge", [0, 3, 0, 2], 1, 300),
    "reflected pads": padded("reflect", [0, 3, 0, 5], 6, 300),
    "edge pads beside a crop": padded("edge", [0, -2, 0, 4], 3, 300),
    "every third step, backwards": sliced_backwards(-1, -END, -3),
    "the first steps, backwards": sliced_backwards(30, 2, -1),
    "positions for at most 1000 tokens, padded to 512": Case(
        """(float[N, T, 4] x) => (float[N, 4] y) {
            length = Shape <start = 1, end = 2> (x)
            used = Slice (positions, zero, length)
            placed = Add (x, used)
            negated = Neg (length)
            missing = Mod (negated, block)
            pads = Concat <axis = 0> (zero, missing)
            padded = Pad (placed, pads, , one)
            total = ReduceSum <keepdims = 0> (padded, one)
            cells = Shape <start = 1, end = 2> (padded)
            count = Cast <to = 1> (cells)
            y = Div (total, count) }""",
        [(normal(1, 16, 4),), (normal(2, 700, 4),)],
        {"positions": normal(1000, 4), "block": [512], "zero": [0], "one": [1]},
    ),
    "audio cut to five seconds": Case(
        """(float[N, 1, T] x) => (float[N, 4] y) {
            kept = Slice (x, zero, end, two)
            frames = Conv <strides = [160]> (kept, w)
            total = ReduceSum <keepdims = 0> (frames, two)
            length = Shape <start = 2> (frames)
            count = Cast <to = 1> (length)
            y = Div (total, count) }""",
        [(normal(1, 1, 16000),), (normal(1, 1, 96000),)],
        {"w": normal(4, 1, 160), "zero": [0], "end": [80000], "two": [2]},
    ),
    "branches that pad a dynamic length": Case(
        f"""(float[N, T] x, float rate) => (float[N, 2] y) {{
            high = Greater (rate, limit)
            y = If (high) <then_branch = {branch("wide")}, else_branch = {branch("narrow")}> }}""",
        [(normal(2, length), np.array(rate, np.float32)) for length, rate in ((16, 16000), (301, 8000))],
        {
            "wide_filter": normal(2, 1, 8),
            "narrow_filter": normal(2, 1, 4),
            "pads": [0, 0, 0, 2],
            "one": [1],
            "two": [2],
            "limit": np.float32(12000),
        },
    ),
    "a causal mask of bytes": Case(
        """(float[T, T] x) => (float[T, T] y) {
            ends = Shape (x)
            corner = Slice (mask, zeros, ends)
            seen = Cast <to = 1> (corner)
            y = Mul (x, seen) }""",
        [(normal(3, 3),), (normal(70, 70),)],
        {"mask": np.tri(100, dtype=np.uint8), "zeros": [0, 0]},
    ),
    "a dynamic axis that is sometimes broadcast": Case(
        """(float[N, T] x, float[N, S] other) => (float[N, U] y) {
            shape = Shape (other)
            y = Expand (x, shape) }""",
        [(normal(2, 1), normal(2, 5)), (normal(2, 5), normal(2, 5)), (normal(2, 5), normal(2, 1))],
        {},
    ),
}
