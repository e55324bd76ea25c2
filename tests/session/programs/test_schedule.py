"""Graphs of kernels and JAX nodes run in few programs, and give what their nodes give one by one."""

import gc

import jax
import numpy as np
import pytest

from mstrain import kernels
from mstrain.graph import Builder, TensorSpec
from mstrain.kernels import KernelSet, current_target
from mstrain.kernels.operators.matmul import matmul
from mstrain.kernels.runtime import library
from mstrain.kernels.steps import Source
from mstrain.ops import OPS, Op, run
from mstrain.passes.specialize import specialize
from mstrain.session.programs.schedule import JaxSegment, schedule
from mstrain.session.programs.step_function import step_function
from tests.kernels.scheduled import run_scheduled
from tests.kernels.test_runtime import accumulate, add, add_in_place, random

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")

FUNCTIONS = {
    "KernelTestProduct": lambda a, b: matmul(current_target(), Source(a), b),
    "KernelTestAdd": add,
    "KernelTestAccumulate": accumulate,
    "KernelTestInPlace": lambda x, *, amount: add_in_place(x, amount),
}


@pytest.fixture(autouse=True)
def kernel_ops(monkeypatch):
    for name, function in FUNCTIONS.items():
        monkeypatch.setitem(OPS, name, Op(name, function))


def finished(builder, outputs, **shapes):
    inputs = [TensorSpec(name, shape, np.dtype(np.float32)) for name, shape in shapes.items()]
    return specialize(builder.graph(inputs, outputs), shapes.values())


def test_neighbours_become_one_program_through_reshapes():
    builder = Builder(["x", "w"])
    first = builder.add("Reshape", builder.add("KernelTestProduct", "x", "w"), shape=(2, 4, 8))
    y = builder.add("Reshape", builder.add("KernelTestProduct", first, "w"), shape=(-1,))
    (program,) = schedule(finished(builder, [y], x=(8, 8), w=(8, 8))).parts
    assert len(program.launches) == 2 and sorted(program.operands) == ["w", "x"] and len(program.results) == 1


def test_values_that_only_kernels_read_stay_out_of_xla():
    builder = Builder(["x"])
    saved = builder.add("KernelTestAdd", "x", "x")
    wave = builder.add("Sin", builder.add("KernelTestAdd", saved, "x"))
    y = builder.add("KernelTestAdd", saved, builder.add("KernelTestAdd", "x", wave))
    graph, x = finished(builder, [y], x=(256, 256)), random(256, 256)
    scheduled = schedule(graph)
    assert [isinstance(part, JaxSegment) for part in scheduled.parts] == [False, True, False]
    assert saved in scheduled.workspace.offsets and scheduled.workspace.nbytes >= x.nbytes
    np.testing.assert_allclose(run_scheduled(graph, {"x": x})[y], 3 * x + np.sin(3 * x), atol=1e-5)


def test_a_node_that_no_kernel_waits_for_cuts_no_program():
    builder = Builder(["x"])
    first = builder.add("KernelTestAdd", "x", "x")
    outputs = [builder.add("Sin", first), builder.add("KernelTestAdd", first, builder.add("Cos", "x"))]
    assert len(schedule(finished(builder, outputs, x=(4, 4))).programs) == 1


def test_equal_layers_share_their_kernel_and_their_memory():
    builder, y = Builder(["x", "w"]), "x"
    for _ in range(50):
        y = builder.add("KernelTestProduct", y, "w")
    scheduled = schedule(finished(builder, [y], x=(64, 64), w=(64, 64)))
    (program,) = scheduled.parts
    assert len(program.launches) == 50 and len({launch.kernel for launch in program.launches}) == 1
    assert len({scheduled.workspace.offsets[launch.outputs[0]] for launch in program.launches[:-1]}) <= 3


def test_a_copy_is_overwritten_in_a_later_program():
    builder = Builder(["x", "y"])
    total = builder.add("KernelTestAdd", "x", "y")
    result = builder.add("KernelTestAccumulate", total, builder.add("Sin", total))
    graph, x = finished(builder, [result], x=(4, 4), y=(4, 4)), random(4, 4)
    assert len(schedule(graph).programs) == 2
    np.testing.assert_allclose(run_scheduled(graph, {"x": x, "y": x})[result], 2 * x + np.sin(2 * x), atol=1e-6)


def test_a_program_that_overwrites_many_buffers_runs_as_several_calls():
    given = {f"x{number}": random(3) + number for number in range(300)}
    builder = Builder(given)
    total = builder.add("KernelTestAdd", "x0", "x299")
    outputs = [builder.add("KernelTestAccumulate", name, total) for name in given]
    graph = finished(builder, outputs, **dict.fromkeys(given, (3,)))
    scheduled = schedule(graph)
    text = jax.jit(step_function(graph, scheduled, KernelSet())).lower(given).as_text()
    assert len(scheduled.parts) == 1 and text.count("custom_call") == 3
    results = run_scheduled(graph, given)
    for name, output in zip(given, outputs):
        np.testing.assert_array_equal(results[output], given[name] + (given["x0"] + given["x299"]))


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_give_the_same_bits(seed):
    builder, rng, values = Builder(["a", "b"]), np.random.default_rng(seed), ["a", "b"]

    def in_place_on_a_view(a, b):
        flat = builder.add("KernelTestInPlace", builder.add("Reshape", a, shape=(-1,)), amount=2.0)
        return builder.add("Reshape", flat, shape=(16, 16))

    moves = [
        lambda a, b: builder.add("KernelTestAdd", a, b),
        lambda a, b: builder.add("KernelTestAdd", a, b),
        lambda a, b: builder.add("KernelTestProduct", a, b),
        lambda a, b: builder.add("KernelTestInPlace", a, amount=1.0),
        in_place_on_a_view,
        lambda a, b: builder.add("Transpose", a),
        lambda a, b: builder.add("Activation", a, kind="relu"),
        lambda a, b: builder.add("KernelTestAdd", a, builder.constant(np.ones((16, 16), np.float32))),
    ]
    for _ in range(16):
        first, second = (values[-1 - int(rng.integers(min(5, len(values))))] for _ in range(2))
        values.append(moves[rng.integers(len(moves))](first, second))
    outputs = [builder.add("Neg", values[-1]), values[-2], values[6], "a"]
    graph = finished(builder, outputs, a=(16, 16), b=(16, 16))
    given = {"a": random(16, 16) / 8, "b": random(16, 16).T / 8}
    expected = run(graph, given)
    for _ in range(2):
        for name, result in run_scheduled(graph, given).items():
            np.testing.assert_array_equal(result, expected[name])


def test_unused_kernels_are_freed_and_then_refused(monkeypatch):
    monkeypatch.setattr(library, "_RECENT_LIMIT", 0)
    builder, x, routines = Builder(["x"]), random(3), KernelSet()
    graph = finished(builder, [y := builder.add("KernelTestInPlace", "x", amount=123.0)], x=(3,))
    compiled = jax.jit(step_function(graph, schedule(graph), routines)).lower({"x": x}).compile()
    add_in_place(x, 124.0)
    np.testing.assert_array_equal(compiled({"x": x})[0][y], x + 123)
    del routines
    gc.collect()
    add_in_place(x, 125.0)
    with pytest.raises(Exception, match="CPU kernel that is not loaded"):
        jax.block_until_ready(compiled({"x": x}))
