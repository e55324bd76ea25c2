"""Seeded random graphs, and the check that two graphs mean the same."""

import jax
import numpy as np

from mstrain.graph import Graph, TensorSpec, TensorType, validate
from mstrain.graph.windows import filter_perm, image_perm
from mstrain.ops import run
from mstrain.passes.rewriter import Rewriter
from mstrain.passes.specialize import specialize

FLOAT = np.dtype(np.float32)
NCHW = {"layout": "channels_first"}


class Net(Rewriter):
    """Builds a specialised graph with seeded weights."""

    def __init__(self, seed=0, **shapes):
        specs = tuple(TensorSpec(name, shape, FLOAT) for name, shape in shapes.items())
        super().__init__(Graph((), specs, (), types={name: TensorType(shape, FLOAT) for name, shape in shapes.items()}))
        self.rng = np.random.default_rng(seed)
        self.weights = []

    def shape(self, name):
        return self.types[name].shape

    def values(self, *shape, variable=True, low=-1.0):
        name = self.constant(self.rng.uniform(low, 1, shape), "w")
        self.weights += [name] if variable else []
        return name

    def channels(self, x, layout="channels_first"):
        return self.shape(x)[1 if layout == "channels_first" else -1]

    def conv(self, x, outputs, window=3, layout="channels_first", order="ois", variable=True, bias=True, **attrs):
        rank = len(self.shape(x))
        sio = (*(window,) * (rank - 2), self.channels(x, layout) // attrs.get("groups", 1), outputs)
        w = self.values(*(sio[axis] for axis in filter_perm(rank, "sio", order)), variable=variable)
        b = [self.values(outputs, variable=variable)] if bias else []
        return self.add("Conv", x, w, *b, pads="same", layout=layout, filter_layout=order, **attrs)

    def batch_norm(self, x, layout="channels_first", variable=True):
        tensors = [self.values(self.channels(x, layout), variable=variable, low=0.3) for _ in range(4)]
        return self.add("BatchNorm", x, *tensors, epsilon=1e-3, layout=layout)

    def relu(self, x):
        return self.add("Activation", x, kind="relu")

    def done(self, *outputs, **fields):
        return validate(self.finish(outputs=outputs, variables=frozenset(self.weights), **fields))


class RandomNet(Net):
    """Grows a graph by one random op at a time. With `per_example`, no op mixes what lies along the input's axis 0."""

    def __init__(self, seed, batch=2, per_example=False):
        super().__init__(seed, x=(batch, 4, 2, 3))
        self.pool, self.first = ["x"], int(per_example)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        rank = len(self.shape(x))
        return int(self.rng.integers(self.first, rank)) - self.pick([0, rank])

    def grow(self, count):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        while len(self.pool) <= count:
            y = self.pick(steps)(self.pick(self.pool[-3:]))
            if y and 2 <= len(self.shape(y)) <= 5 and np.prod(self.shape(y)[1:]) <= 200:
                self.pool.append(y)
        return self.done(*dict.fromkeys([self.pool[-1], self.pool[-2], self.pick(self.pool[1:])]))

    def step_conv(self, x):
        if len(self.shape(x)) in (3, 4):
            layout, variable = self.pick(["channels_first", "channels_last"]), self.pick([True, False])
            order = self.pick(["ois", "osi", "sio"])
            y = self.conv(x, self.pick([1, 4]), self.pick([1, 2]), layout, order, variable, self.pick([True, False]))
            return self.pick([y, self.batch_norm(y, layout, variable)])

    def step_pool(self, x):
        if len(self.shape(x)) == 4:
            return self.add(self.pick(["MaxPool", "AvgPool"]), x, window=(2, 1), pads="same", **NCHW)

    def step_unary(self, x):
        return self.pick([self.add("Activation", x, kind="tanh"), self.add("Identity", x), self.add("Neg", x)])

    def step_binary(self, x):
        other = self.pick([y for y in self.pool if self.shape(y) == self.shape(x)])
        return self.add(self.pick(["Add", "Sub", "Maximum"]), x, other)

    def step_broadcast(self, x):
        shape = [self.pick([1, size]) for size in self.shape(x)[self.rng.integers(self.first, 4) :]]
        return self.add("Mul", self.values(*shape, variable=self.pick([True, False])), x)

    def step_transpose(self, x):
        rank = len(self.shape(x))
        shuffled = (*range(self.first), *map(int, self.rng.permutation(range(self.first, rank))))
        return self.add("Transpose", x, perm=self.pick([shuffled, image_perm(rank, "channels_first", "channels_last")]))

    def step_reshape(self, x):
        shape, axis = list(self.shape(x)), self.axis(x) % len(self.shape(x))
        split = [2, shape[axis] // 2] if shape[axis] % 2 == 0 else [1, shape[axis]]
        merged = [*shape[:axis], int(np.prod(shape[axis : axis + 2])), *shape[axis + 2 :]]
        return self.reshape(x, self.pick([[*shape[:axis], *split, *shape[axis + 1 :]], merged]))

    def step_unit_axis(self, x):
        axis = self.axis(x)
        if self.shape(x)[axis] == 1:
            return self.add("Squeeze", x, axes=(axis,))
        return self.add("Unsqueeze", x, axes=(axis,))

    def step_concat(self, x):
        return self.add("Concat", x, self.step_binary(x), axis=self.axis(x))

    def step_split(self, x):
        axis = self.axis(x)
        if self.shape(x)[axis] > 1:
            return self.pick(self.add_many("Split", 2, x, axis=axis, count=2))

    def step_slice(self, x):
        return self.add("Slice", x, starts=(-1,), ends=(-99,), steps=(-2,), axes=(self.axis(x),))

    def step_pad(self, x):
        pads = [0] * 2 * len(self.shape(x))
        pads[self.axis(x)] = 1
        return self.add("Pad", x, pads=tuple(pads), mode=self.pick(["constant", "edge"]))

    def step_reduce(self, x):
        kind = self.pick(["mean", "max"])
        return self.add("Reduce", x, kind=kind, axes=(self.axis(x),), keepdims=self.pick([True, False]))

    def step_softmax(self, x):
        return self.add("Softmax", x, axis=self.axis(x))

    def step_repeat(self, x):
        axis, shape = self.axis(x), list(self.shape(x))
        if shape[axis] == 1:
            shape[axis] = 3
            return self.add("Expand", x, shape=tuple(shape))
        return self.add("Tile", x, repeats=tuple(1 + (i == axis % len(shape)) for i in range(len(shape))))

    def step_resize(self, x):
        sizes = list(self.shape(x))
        sizes[self.axis(x)] += 1
        return self.add("Resize", x, sizes=tuple(sizes), mode="linear")

    def step_along_axis(self, x):
        axis = self.axis(x)
        norm = self.add("Norm", x, axes=(axis,), keepdims=True)
        return self.pick([norm, self.add("Accumulate", x, kind="sum", axis=axis)])

    def step_dense(self, x):
        return self.add("MatMul", x, self.values(self.shape(x)[-1], 2))


def seeded_inputs(graph):
    rng = np.random.default_rng(1)
    return {spec.name: rng.normal(size=spec.shape).astype(spec.dtype) for spec in graph.inputs}


def results(graph, *givens):
    """The outputs and updates for each set of inputs."""

    def compute(given):
        values = run(graph, given)
        return [values[name] for name in graph.outputs], {name: values[new] for name, new in graph.updates.items()}

    compiled = jax.jit(compute)
    return [[np.asarray(leaf) for leaf in jax.tree.leaves(compiled(given))] for given in givens]


def assert_equivalent(before, after):
    """The same interface, true types, and the same results after the variables have changed."""
    validate(after)
    assert (after.inputs, after.outputs, set(after.updates)) == (before.inputs, before.outputs, set(before.updates))
    assert after.variables == before.variables
    inferred = specialize(after, [spec.shape for spec in after.inputs]).types
    assert all(after.types[name] == inferred[name] for name in after.producers if name in inferred)
    given = seeded_inputs(before) | {name: np.asarray(before.tensors[name]) * 0.9 for name in before.variables}
    for expected, actual in zip(*results(before, given), *results(after, given), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * max(1, np.abs(expected).max()))


def with_loss(graph):
    """The graph with one output, a scalar that weighs each element of each output differently."""
    builder = Rewriter(graph)
    builder.keep(*graph.nodes)
    rng = np.random.default_rng(2)
    terms = [builder.add("Mul", y, builder.constant(rng.normal(size=graph.types[y].shape))) for y in graph.outputs]
    return builder.finish(outputs=(builder.add("AddN", *(builder.add("Reduce", term, kind="sum") for term in terms)),))
