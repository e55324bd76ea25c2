"""Models that take the writer off its main road, each with inputs of two sizes."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import mstrain
from tests.formats.ms.cases import normal
from tests.formats.ms.runtime_rules import broken_rules
from tests.formats.onnx.files import model_of

A, B = 0.5 * normal(4, 4), normal(4, 4, seed=1)


def from_text(text, opset=18, **tensors):
    return mstrain.Model.load(model_of(text, opset, **tensors).SerializeToString())


def branch():
    def apply(p, x):
        h = jax.lax.cond(x.sum() > 0, lambda: x @ p["a"], lambda: jnp.square(x) - 1)
        return jax.lax.cond(h.max() > 2, lambda: h + x, lambda: p["b"][:1] * x), x * 2

    x = normal(2, 4)
    return mstrain.Model.from_jax(apply, {"a": A, "b": B}, x), [(x,), (-x,), (np.abs(normal(3, 4)) / 9,)]


def loop():
    def apply(p, x):
        def body(state):
            count, h = state
            inner = jax.lax.while_loop(lambda v: jnp.abs(v).max() > 0.9, lambda v: v * 0.7, h @ p["a"] + x)
            return count + 1, jax.lax.cond(count % 2 == 0, jnp.sin, jnp.negative, inner)

        return jax.lax.while_loop(lambda state: state[0] < x.max() * 3, body, (0, x))[1] + x

    x = normal(2, 4)
    return mstrain.Model.from_jax(apply, {"a": A}, x), [(x,), (-np.abs(x),), (normal(3, 4),)]


def recurrent(op, gates, hidden, options):
    text = f"""(float[T, N, 3] x) => (float[T, D, N, H] y, float[D, N, H] h) {{
        y, h = {op} <hidden_size = {hidden}, {options}> (x, w, r, b) }}"""
    sides, rows = 1 + ("bidirectional" in options), gates * hidden
    weights = {"w": normal(sides, rows, 3), "r": normal(sides, rows, hidden), "b": normal(sides, 2 * rows)}
    return from_text(text, **{k: v / 3 for k, v in weights.items()}), [(normal(5, 1, 3),), (normal(2, 3, 3),)]


def any_image_size():
    text = """(float[N, 3, H, W] x) => (float[N, 4, H, W] y, float[N, 4] z) {
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, b)
        n = InstanceNormalization (a, b, b)
        p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (n)
        u = Resize <mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (p, , two)
        s = Shape <start = 2> (x)
        lead = Shape <end = 2> (u)
        sizes = Concat <axis = 0> (lead, s)
        y = Resize <mode = "linear"> (u, , , sizes)
        g = GlobalAveragePool (p)
        z = Flatten (g) }"""
    model = from_text(text, w=normal(4, 3, 3, 3), b=normal(4), two=np.array([1, 1, 2, 2], "f"))
    return model, [(normal(1, 3, 16, 20),), (normal(2, 3, 23, 14),)]


def square_transpose():
    text = """(float[N, 4, 4] x) => (float[N, 16] y) {
        a = Neg (x)
        t = Transpose <perm = [0, 2, 1]> (a)
        y = Reshape (t, rows) }"""
    return from_text(text, rows=[-1, 16]), [(normal(1, 4, 4),), (normal(3, 4, 4),)]


def any_length():
    text = """(int64[N, T] ids, int64[N, T] mask) => (float[N, T, 4] y) {
        length = Shape <start = 1> (ids)
        positions = Slice (table, zero, length, zero)
        words = Gather (table, ids)
        x = Add (words, positions)
        scores = Einsum <equation = "ntd,nsd->nts"> (x, x)
        keep = Cast <to = 9> (mask)
        rows = Unsqueeze (keep, one)
        masked = Where (rows, scores, low)
        weights = Softmax (masked)
        y = MatMul (weights, x) }"""
    model = from_text(text, table=normal(300, 4), zero=[0], one=[1], low=np.float32(-np.inf))
    ids = np.arange(21).reshape(3, 7)
    return model, [(ids[:1, :2], np.ones((1, 2), int)), (ids, (ids % 7 < 5).astype(int))]


def audio():
    text = """(float[N, 4, T] x) => (float[N, 4, S] y) {
        a = Conv <group = 2, dilations = [2], pads = [2, 2]> (x, w, b)
        p = AveragePool <kernel_shape = [3], pads = [1, 1], count_include_pad = 1> (a)
        y = ConvTranspose <strides = [2], group = 2> (p, w) }"""
    return from_text(text, w=normal(4, 2, 3), b=normal(4)), [(normal(1, 4, 9),), (normal(3, 4, 12),)]


MODELS = {
    "branch": branch,
    "loop": loop,
    "gru": lambda: recurrent("GRU", 3, 4, 'linear_before_reset = 1, direction = "reverse"'),
    "lstm": lambda: recurrent("LSTM", 4, 8, 'direction = "bidirectional"'),
    "narrow lstm": lambda: recurrent("LSTM", 4, 3, 'direction = "forward"'),
    "any image size": any_image_size,
    "square transpose": square_transpose,
    "any length": any_length,
    "audio": audio,
}


def export(model, path, **options):
    """Export by the rules of Lite's runtimes, and give a function that makes the file's inputs from the model's."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        notes = model.export(path, **options).notes
    assert broken_rules(path) == {}
    turned = [any(f"{spec.name!r} is NHWC" in note for note in notes) for spec in model.inputs]

    def adapted(*arrays):
        narrowed = (x.astype(np.int32) if x.dtype == np.int64 else x for x in arrays)
        return [x.transpose(0, 2, 3, 1) if turn else x for x, turn in zip(narrowed, turned)]

    return adapted


def assert_same_outputs(found, expected):
    """Within 1e-4 of each output's largest value."""
    found, expected = (list(side) if isinstance(side, tuple | list) else [side] for side in (found, expected))
    for values, truth in zip(found, expected, strict=True):
        np.testing.assert_allclose(values, truth, rtol=0, atol=1e-4 * np.abs(truth).max(), strict=True)


def assert_loads_again(name, path):
    model, batches = MODELS[name]()
    adapted = export(model, path)
    again = mstrain.Model.load(path)
    for arrays in batches[-2:]:
        assert_same_outputs(again(*adapted(*arrays)), model(*arrays))


def assert_exports(case, path, predict):
    """`predict(path, *arrays)` gives what ONNX Runtime gives for one of the `export_cases`."""
    adapted = export(case.model(), path)
    for arrays in case.batches:
        assert_same_outputs(predict(path, *adapted(*arrays)), case.expected(arrays))


def predict_here(path, *arrays):
    return mstrain.Model.load(path)(*arrays)
