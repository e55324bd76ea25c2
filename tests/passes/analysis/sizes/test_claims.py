"""Whatever the analysis claims is so at sizes far from each other."""

import random

import numpy as np
import pytest

from mstrain.errors import ModelError
from mstrain.graph import Builder, Ref, TensorSpec
from mstrain.passes.analysis.sizes import infer_sizes
from mstrain.passes.specialize import specialize
from tests.ops.rows import FORWARD
from tests.passes.analysis.sizes.claims import claims_hold

END = 2**31 - 1
SIZES = (1, 2, 3, 5, 8, 17, 64, 100, 511, 513, 1500)


def with_dynamic_sizes(row):
    """The row's graph, in which each size above 1 that its first input has is dynamic, wherever it stands."""
    graph = row.file().graph
    names = {size: f"n{size}" for spec in graph.inputs[:1] for size in spec.shape if size > 1}
    inputs = (spec._replace(shape=tuple(names.get(size, size) for size in spec.shape)) for spec in graph.inputs)
    return graph.replace(inputs=tuple(inputs)), {name: size for size, name in names.items()}


@pytest.mark.parametrize("row", FORWARD, ids=lambda row: row.op)
def test_each_op(row):
    graph, example = with_dynamic_sizes(row)
    sizes = infer_sizes(graph)
    assert all(sizes[name].known_dtype is not None for name in graph.outputs)
    # These two may have another rank at other sizes.
    assert row.op in ("Squeeze", "GatherND") or all(sizes[name].dims is not None for name in graph.outputs)
    assert claims_hold(graph, sizes, example)
    for name, size in zip(example, (37, 1, 12)):
        claims_hold(graph, sizes, example | {name: size})


class RandomSizes(Builder):
    """A chain of ops on a value of rank 3, whose attributes are random arithmetic on the sizes so far."""

    def __init__(self, seed):
        super().__init__(["x"])
        self.rng, self.values = random.Random(seed), ["x"]
        self.spec = TensorSpec("x", ("n", 2, "length"), np.dtype(np.float32))

    def ints(self, *values):
        return self.constant(np.array(values, np.int32))

    def size(self, x=None, axis=None):
        axis = self.rng.choice([0, 2, 2, -1]) if axis is None else axis
        return self.add("Gather", self.add("Shape", x or self.rng.choice(self.values)), self.ints(axis))

    def number(self, depth=2):
        choice, pick = self.rng.randrange(9) if depth else 0, self.rng.choice
        if choice < 2:
            return self.size() if self.rng.random() < 0.7 else self.ints(pick([-7, -1, 0, 1, 4, 100, 512]))
        first = self.number(depth - 1)
        if choice < 4:
            return self.add(
                pick(["Div", "FloorDiv", "Mod", "FloorMod", "Mul"]), first, self.ints(pick([2, 3, 512, -4]))
            )
        if choice < 7:
            return self.add(pick(["Add", "Sub", "Maximum", "Minimum"]), first, self.number(depth - 1))
        if choice == 7:
            return self.add("Where", self.condition(first), self.number(depth - 1), first)
        real = self.add("Cast", first, dtype=np.dtype(np.float32))
        real = self.add(pick(["Mul", "Div", "Sub"]), real, self.constant(np.float32(pick([0.5, 2, 3, 0.7, 160]))))
        return self.add("Cast", self.add(pick(["Floor", "Ceil", "Neg"]), real), dtype=np.dtype(np.int32))

    def condition(self, number):
        comparison = self.rng.choice(["Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"])
        return self.add(comparison, number, self.number(0))

    def vector(self, *parts):
        return Ref(self.add("Concat", *(part if isinstance(part, str) else self.ints(part) for part in parts), axis=0))

    def step_slice(self, x):
        end = self.number() if self.rng.random() < 0.7 else self.ints(self.rng.choice([END, -END]))
        step = self.rng.choice([1, 1, 1, 2, 3, -1, -2])
        return self.add("Slice", x, starts=Ref(self.number(1)), ends=Ref(end), axes=(2,), steps=(step,))

    def step_pad(self, x):
        return self.add("Pad", x, pads=self.vector(self.rng.randrange(3), self.number()), axes=(2,))

    def window(self):
        pads = self.rng.choice(["same", "valid", "same_lower", ((1, 1),), ((0, 4),)])
        return {"pads": pads, "strides": (self.rng.randrange(1, 5),), "layout": "channels_first"}

    def step_convolve(self, x):
        w = self.constant(np.ones((self.rng.randrange(1, 6), 2, 2), np.float32))
        op = self.rng.choice(["Conv", "Conv", "ConvTranspose"])
        return self.add(op, x, w, dilations=(self.rng.randrange(1, 3),), **self.window())

    def step_pool(self, x):
        rounding = self.rng.choice(["floor", "ceil", "ceil_all"])
        return self.add("MaxPool", x, window=(self.rng.randrange(1, 5),), rounding=rounding, **self.window())

    def step_reshape(self, x):
        targets = [
            (0, 2, -1),
            (-1, 2, self.size(x, 2)),
            (self.size(x, 2), -1, self.size(x, 0)),
            (-1, 2, self.number(1)),
        ]
        flat = self.add("Flatten", x) if self.rng.random() < 0.3 else x
        return self.add("Reshape", flat, shape=self.vector(*self.rng.choice(targets)), copy_zeros=True)

    def step_resize(self, x):
        if self.rng.random() < 0.5:
            return self.add("Resize", x, sizes=Ref(self.number(1)), axes=(2,))
        return self.add("Resize", x, scales=(self.rng.choice([2.0, 0.5, 1.5, float(np.float32(0.7))]),), axes=(2,))

    def step_join(self, x):
        other = self.rng.choice(self.values)
        return self.add("Add", x, other) if self.rng.random() < 0.4 else self.add("Concat", x, other, axis=2)

    def step_split(self, x):
        return self.rng.choice(self.add_many("Split", 3, x, axis=2, count=3))

    def step_repeat(self, x):
        if self.rng.random() < 0.5:
            return self.add("Tile", x, repeats=(self.rng.randrange(1, 3),))
        mean = self.add("Reduce", x, kind="sum", axes=(2,), keepdims=True)
        return self.add("Expand", mean, shape=Ref(self.number(1)))

    def step_range(self, x):
        start, limit = (Ref(self.add("Squeeze", self.number(1), axes=(0,))) for _ in range(2))
        places = self.add(
            "Range", start=start, limit=limit, delta=self.rng.choice([1, 2, -3]), dtype=np.dtype(np.int32)
        )
        return self.add("Gather", x, places, axis=2)

    def step_branch(self, x):
        sides = {}
        for key in ("then_branch", "else_branch"):
            side = RandomSizes(self.rng.random())
            sides[key] = side.graph([side.spec], [self.rng.choice([side.step_pool, side.step_slice])("x")])
        return self.add("If", self.condition(self.number(1)), x, **sides)

    def grown(self, count):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(10 * count):
            mark = len(self.nodes)
            result = self.rng.choice(steps)(self.values[-1])
            try:
                typed = specialize(self.graph([self.spec], [result]), [(2, 2, 64)])
                works = 0 < typed.types[result].size < 20000
            except ModelError:
                works = False
            if works:
                self.values.append(result)
            else:
                del self.nodes[mark:]
            if len(self.values) > count:
                break
        return self.graph([self.spec], self.values[-1:]).pruned()


def check_random_sizes(seed):
    graph = RandomSizes(seed).grown(4)
    sizes, rng = infer_sizes(graph), random.Random(seed)
    assert claims_hold(graph, sizes, {"n": 2, "length": 64})
    for length in rng.sample(SIZES, 4):
        claims_hold(graph, sizes, {"n": rng.choice([1, 2, 3]), "length": length})


@pytest.mark.parametrize("seed", range(20))
def test_random_arithmetic_on_sizes(seed):
    check_random_sizes(seed)
