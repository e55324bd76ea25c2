"""Frozen weights stay in their few bits, and a model over them behaves as one over their float32 values does."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

from mstrain import LoRA, Model, ModelError, kernels
from mstrain.graph import Quantized
from mstrain.session.programs import compiler
from mstrain.session.programs.schedule import JaxSegment, schedule
from tests.formats.onnx.files import assert_near, model_of, normal, run_onnxruntime
from tests.kernels.cases import quantized

WIDE = 272  # 16-bit matrices are kept from about 256x256 on
X, Y = normal(5, WIDE), np.arange(5)


def levels(dtype, *shape):
    bounds = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(bounds.min, bounds.max + 1, shape).astype(dtype)


def scales(size, *shape):
    return np.float32(size * (1 + np.abs(normal(*shape))))


def linear(dtype, shape, grid, attrs=""):
    """The node that gives the float tensor `v`, and its stored tensors. `grid` is the shape of the scales."""
    size = 0.1 / 2 ** ml_dtypes.iinfo(dtype).bits
    tensors = {"w": levels(dtype, *shape), "s": scales(size, *grid), "z": levels(dtype, *grid)}
    return f"v = DequantizeLinear {attrs} (w, s, z)", tensors


def dense(weight):
    return f"{weight[0]}  b = MatMul(a, v)", weight[1]


def n_bits(bits, block, zero_points):
    blocks = -(-WIDE // block)
    tensors = {"w": levels(np.uint8, WIDE, blocks, block * bits // 8), "s": scales(0.1 / 2**bits, WIDE * blocks)}
    if zero_points:
        tensors["z"] = levels(np.uint8, WIDE * -(-blocks * bits // 8))
    attrs = f"<K = {WIDE}, N = {WIDE}, bits = {bits}, block_size = {block}>"
    return f"b = com.microsoft.MatMulNBits {attrs} (a, {', '.join(tensors)})", tensors


SQUARE = (WIDE, WIDE)
# The layer from `a` to `b`, and the most bytes that an element of its weight may take.
LAYERS = {
    "int8": (dense(linear(np.int8, SQUARE, ())), 1.01),
    "uint8 by channel": (dense(linear(np.uint8, SQUARE, (WIDE,), "<axis = 1>")), 1.05),
    "int4 by channel": (dense(linear(ml_dtypes.int4, SQUARE, (WIDE,), "<axis = 1>")), 0.55),
    "int4 blocks": (dense(linear(ml_dtypes.int4, SQUARE, (9, WIDE), "<axis = 0, block_size = 32>")), 0.7),
    "uint4 odd blocks": (dense(linear(ml_dtypes.uint4, SQUARE, (WIDE, 13), "<axis = 1, block_size = 21>")), 0.75),
    "4 bits": (n_bits(4, 32, zero_points=False), 0.65),
    "4 bits with zero points": (n_bits(4, 16, zero_points=True), 0.85),
    "2 bits": (n_bits(2, 32, zero_points=False), 0.4),
    "8 bits": (n_bits(8, 64, zero_points=True), 1.1),
    "float16": (dense(("v = Cast <to = 1> (w)", {"w": np.float16(normal(*SQUARE) / 20)})), 2.01),
    "bfloat16": (dense(("v = Cast <to = 1> (w)", {"w": (normal(*SQUARE) / 20).astype(ml_dtypes.bfloat16)})), 2.01),
}


def file_of(nodes, tensors):
    text = f"(float[N, {WIDE}] x) => (float[N, {WIDE}] y) {{ a = MatMul(x, first)  {nodes}  y = Tanh(b) }}"
    return model_of(text, 21, first=normal(*SQUARE) / 20, **tensors)


def load(file):
    return Model.load(file.SerializeToString())


def held(model):
    return model._network.store.values["w"]


def expanded(file):
    """The same model with float32 weights."""
    model = load(file)
    model.compile("sgd", "mse", trainable="*")
    assert not isinstance(held(model), Quantized)
    return model


def assert_same_weights(model, other, tolerance=0):
    found, expected = model.get_weights(), other.get_weights()
    assert found.keys() == expected.keys()
    for name in expected:
        assert_near(found[name], expected[name], tolerance)


@pytest.fixture
def schedules(monkeypatch, tmp_path):
    """Each graph that is compiled, with its schedule."""
    seen, executable_of = [], compiler._executable

    def noting(graph):
        seen.append((graph, schedule(graph)))
        return executable_of(graph)

    monkeypatch.setenv("MSTRAIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_executable", noting)
    return seen


def assert_never_expanded(graph, scheduled):
    if kernels.enabled():
        assert "dequantize" not in {launch.kernel.name for part in scheduled.programs for launch in part.launches}
        segments = [part for part in scheduled.parts if isinstance(part, JaxSegment)]
        assert "DequantizeWeight" not in {node.op for part in segments for node in part.nodes}
    assert not any(isinstance(tensor, Quantized) for tensor in graph.tensors.values())


@pytest.mark.parametrize("kind", LAYERS)
def test_lora_trains_over_packed_weights(kind, schedules, tmp_path):
    layer, most_bytes = LAYERS[kind]
    file = file_of(*layer)
    model, judge = load(file), expanded(file)
    assert_near(model(X), run_onnxruntime(file, X, optimize=False)[0])
    for each in (judge, model):
        each.compile("sgd", "cross_entropy", learning_rate=0.5, lora=LoRA(rank=2))
        for _ in range(2):
            each.train_step(X, Y)
    assert_never_expanded(*schedules[-1])
    assert len(schedules[-1][1].programs) == kernels.enabled()
    assert held(model).nbytes <= most_bytes * WIDE**2
    assert_same_weights(model, judge, 1e-4)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).get_weights()["w"], judge.get_weights()["w"])

    model.compile("sgd", "mse", trainable="first")
    model.export(tmp_path / "merged.onnx")
    assert_near(run_onnxruntime(tmp_path / "merged.onnx", X)[0], judge(X))


@pytest.mark.parametrize("kind", ["int4 blocks", "4 bits with zero points", "bfloat16"])
@pytest.mark.parametrize(("suffix", "quantize"), [("onnx", None), ("onnx", "int8"), ("ms", None), ("mlmodel", None)])
def test_blocked_and_16_bit_weights_export_as_their_float32_values_do(kind, suffix, quantize, tmp_path):
    file, paths = file_of(*LAYERS[kind][0]), [tmp_path / f"{name}.{suffix}" for name in "ab"]
    for model, path in zip((load(file), expanded(file)), paths):
        model.export(path, quantize=quantize)
    assert paths[0].read_bytes() == paths[1].read_bytes()


@pytest.mark.parametrize("seed", range(12))
def test_a_transpose_and_single_elements_agree_with_the_whole(seed):
    rng = np.random.default_rng(seed)
    weight, values = quantized(rng, 5, 34, 19)
    index = tuple(rng.integers(size, size=40) for size in values.shape)
    np.testing.assert_array_equal(weight.transpose((2, 0, 1)), values.transpose(2, 0, 1))
    np.testing.assert_array_equal(weight[index], values[index], strict=True)


def test_4_bit_channels_export_in_4_bits(tmp_path):
    nodes, tensors = LAYERS["int4 by channel"][0]
    load(file_of(nodes, tensors)).export(tmp_path / "out.onnx")
    written = {tensor.name: tensor for tensor in onnx.load(tmp_path / "out.onnx").graph.initializer}
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(written["w"]), tensors["w"], strict=True)


def test_saved_weights_leave_a_packed_weight_packed_and_new_values_replace_it(tmp_path):
    model = load(file_of(*LAYERS["4 bits"][0]))
    model.save_weights(tmp_path / "weights.npz")
    model.load_weights(tmp_path / "weights.npz")
    assert held(model).encoding.bits == 4
    model(X)
    model.set_weights({"w": np.eye(WIDE, dtype=np.float32)})
    rounded = np.asarray(model.to_file().graph.tensors["w"])
    assert_near(rounded, np.eye(WIDE, dtype=np.float32), 0.1)
    assert_near(model(X), np.tanh(X @ model.get_weights()["first"] @ rounded.T))


@pytest.mark.parametrize("kind", ["4 bits with zero points", "float16"])
def test_a_new_head_leaves_the_other_weights_packed(kind):
    nodes, tensors = LAYERS[kind][0]
    text = f"(float[N, {WIDE}] a) => (float[N, {WIDE}] y) {{ {nodes}  c = Tanh(b)  y = MatMul(c, last) }}"
    file = model_of(text, 21, last=normal(*SQUARE) / 20, **tensors)
    model, judge = load(file).replace_head(5), expanded(file).replace_head(5)
    for each in (judge, model):
        each.compile("sgd", "cross_entropy")
        each.fit(X, Y, epochs=2, verbose=False)
    assert isinstance(held(model), Quantized)
    assert_same_weights(model, judge, 1e-4)


def test_a_checkpoint_over_packed_weights_resumes_exactly(tmp_path):
    def fitted(epochs, **options):
        model = load(file_of(*LAYERS["4 bits"][0]))
        model.compile("adam", "cross_entropy", lora=LoRA(rank=2))
        model.fit(X, Y, epochs=epochs, verbose=False, **options)
        return model

    fitted(1, checkpoint=tmp_path / "run")
    resumed = fitted(3, checkpoint=tmp_path / "run")
    assert_same_weights(resumed, fitted(3))
    assert held(resumed).encoding.bits == 4


def test_a_packed_filter_and_table_are_read_in_place(schedules):
    table, stored = linear(ml_dtypes.uint4, (50, 20), (50, 3), "<axis = 1, block_size = 8>")
    text = f"""(int64[N, 6, 7] ids) => (float[N, 24, 4, 5] y) {{
        {table}  e = Gather(v, ids)  m = MatMul(e, first)  t = Transpose <perm = [0, 3, 1, 2]> (m)
        f = DequantizeLinear <axis = 1, block_size = 16> (filter, steps)  y = Conv(t, f)
    }}"""
    filters = {"filter": levels(ml_dtypes.int4, 24, 20, 3, 3), "steps": scales(0.02, 24, 2, 3, 3)}
    file, ids = model_of(text, 21, first=normal(20, 20), **filters, **stored), np.arange(84).reshape(2, 6, 7) % 50
    model, judge = load(file), expanded(file)
    assert_near(model(ids), run_onnxruntime(file, ids, optimize=False)[0])
    assert_same_weights(model, judge)
    gradients = []
    for each in (judge, model):
        each.compile("sgd", "mse", trainable="first")
        gradients.append(each.gradients(ids, normal(2, 24, 4, 5))["first"])
    assert_near(*gradients)
    assert_never_expanded(*schedules[-1])
    assert model._network.store.values["filter"].encoding.bits == held(model).encoding.bits == 4


@pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")
def test_a_weight_that_no_kernel_decodes_is_expanded_for_one_reader_at_a_time(schedules):
    count, (_, tensors) = 6, linear(np.int8, (2, WIDE, WIDE), ())
    nodes = "  ".join(
        f"v{i} = DequantizeLinear(w{i}, s, z)  p{i} = MatMul(h{i}, v{i})  h{i + 1} = Tanh(p{i})" for i in range(count)
    )
    text = f"(float[2, 3, {WIDE}] x) => (float[2, 3, {WIDE}] h{count}) {{ h0 = MatMul(x, first)  {nodes} }}"
    stacks = {f"w{i}": np.roll(tensors["w"], i) for i in range(count)}
    file, x = model_of(text, 21, first=normal(*SQUARE) / 20, s=tensors["s"], z=np.int8(3), **stacks), normal(2, 3, WIDE)
    model, gradients = load(file), []
    assert_near(model(x), run_onnxruntime(file, x, optimize=False)[0])
    for trainable in ("*", "first"):
        model = load(file)
        model.compile("sgd", "mse", trainable=trainable)
        gradients.append(model.gradients(x, x)["first"])
    assert_near(*gradients)
    graph, scheduled = schedules[-1]
    assert [node.op for node in graph.nodes].count("KernelDequantize") == 2 * count
    assert scheduled.workspace.nbytes < 2 * 4 * tensors["w"].size


@pytest.mark.parametrize(
    "layer",
    [
        dense(linear(np.int8, SQUARE, (WIDE - 1,), "<axis = 1>")),
        dense(linear(np.int8, SQUARE, (8, WIDE), "<axis = 0, block_size = 32>")),
        dense(linear(np.int8, SQUARE, (9, 5), "<axis = 0, block_size = 32>")),
        (LAYERS["4 bits"][0][0], LAYERS["4 bits"][0][1] | {"s": normal(WIDE, 8)}),
        (LAYERS["4 bits"][0][0], LAYERS["4 bits"][0][1] | {"w": levels(np.uint8, WIDE, 8, 16)}),
    ],
)
def test_parts_that_do_not_fit_each_other_are_refused(layer):
    with pytest.raises(ModelError, match=r"size 271|scales and zero points that fit|272 weights of 4 bits"):
        load(file_of(*layer))
