"""Random ops: what they draw, and when. tests/extended/test_random_ops.py has PyTorch's, and the runtimes."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from mstrain import Model, ModelError, kernels
from mstrain.callbacks import LambdaCallback
from tests.formats.onnx.files import model_of, normal, run_onnxruntime
from tests.kernels.scheduled import assert_steps_are_one_program
from tests.models import Sketch, assert_same, compiled

ZEROS = np.zeros((2000, 8), np.float32)


def loaded(steps, output="float[n, 8] y", batch="n", **tensors):
    return Model.load(model_of(f"(float[{batch}, 8] x) => ({output}) {{ {steps} }}", **tensors).SerializeToString())


def assert_follows(values, distribution):
    assert stats.kstest(values.ravel(), distribution.cdf).pvalue > 1e-4
    assert abs(np.corrcoef(values.ravel()[1:], values.ravel()[:-1])[0, 1]) < 0.04


@pytest.mark.parametrize(
    ("steps", "distribution"),
    [
        ("y = RandomNormalLike<mean = 1.0, scale = 3.0, seed = 5.0>(x)", stats.norm(1, 3)),
        ("y = RandomUniformLike<low = -1.0, high = 3.0>(x)", stats.uniform(-1, 4)),
        ("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)", stats.norm(0, 2**0.5)),
        # A file for one example, whose noise must not be shared when it is given many.
        ("a = RandomNormal<shape = [1, 8]>() y = Add(x, a)", stats.norm()),
        ("a = RandomUniform<shape = [1, 8]>() y = Add(x, a)", stats.uniform()),
    ],
)
def test_predictions_and_exports_draw_from_the_distribution(steps, distribution, tmp_path):
    model = loaded(steps, "float[1, 8] y", batch=1)
    first, second = (model.predict(ZEROS, batch_size=500) for _ in range(2))
    assert_follows(first, distribution)
    assert not np.isclose(first[:500], first[500:1000]).all(1).any() and not np.isclose(first, second).all(1).any()
    for name in ("m.onnx", "m.ms"):
        model.export(tmp_path / name)
        assert_follows(Model.load(tmp_path / name).predict(ZEROS, batch_size=2000), distribution)
    rows = [run_onnxruntime((tmp_path / "m.onnx").read_bytes(), ZEROS[:1])[0] for _ in range(2)]
    assert np.ptp(rows[0]) > 0
    with pytest.raises(ModelError, match="Random"):
        model.export(tmp_path / "m.mlmodel")


def test_bernoulli_and_multinomial_follow_their_inputs():
    shares = np.linspace(0, 1, 8, dtype=np.float32)
    ones = loaded("y = Bernoulli(x)")(ZEROS + shares)
    assert set(ones.flat) == {0, 1} and not ones[:, 0].any() and ones[:, -1].all()
    np.testing.assert_allclose(ones.mean(0), shares, atol=0.04)
    classes = loaded("y = Multinomial<sample_size = 5, dtype = 7>(x)", "int64[n, 5] y")(ZEROS + 3 * shares)
    assert classes.shape == (2000, 5) and classes.dtype == np.int64
    np.testing.assert_allclose(np.bincount(classes.ravel()) / classes.size, softmax(3 * shares), atol=0.02)


def test_each_round_of_a_loop_draws_anew():
    body = "g (int64 i, bool c, float[n, 8] a) => (bool d, float[n, 8] b)"
    body += "{ d = Identity(c) e = RandomNormalLike(a) b = Add(a, e) }"
    model = loaded(f"y = Loop<body = {body}>(rounds, , x)", rounds=np.int64(4))
    assert_follows(model(ZEROS), stats.norm(0, 2))


def autoencoder(width=8, depth=1):
    s = Sketch(x=(8,))
    y = s.act(s.dense("x", "first", 8, width))
    for layer in range(depth):
        y = s.act(s.dense(y, f"hidden{layer}", width, width))
        y = s.add("Add", y, s.add("Mul", y, s.add("Random", y, kind="normal")))
    return s.model(s.dense(y, "last", width, 8))


X = normal(16, 8)


def trained(seed=0, options=(), model=autoencoder, **fit):
    model = compiled(model(), "sgd", "mse", learning_rate=0.01, **dict(options))
    fit = {"batch_size": 8, "shuffle": False, "validation_data": (X, X), "epochs": 2} | fit
    return model, model.fit(fit.pop("x", X), fit.pop("y", X), seed=seed, verbose=False, **fit)


def test_training_follows_the_seed_and_resumes_exactly(tmp_path):
    def look(run):
        run.model.predict(X)
        run.model.evaluate(X, X, verbose=False)

    with pytest.raises(ZeroDivisionError):
        stop = LambdaCallback(on_train_step_begin=lambda run: 1 / (run.epoch + run.step - 2))
        trained(checkpoint=tmp_path, checkpoint_every=1, callbacks=[stop])
    expected = trained()
    for other in trained(checkpoint=tmp_path), trained(callbacks=[LambdaCallback(on_train_step_end=look)]):
        assert_same(other[0], expected[0])
        assert_same(other[1], expected[1])
    assert trained(seed=1)[1]["loss"] != expected[1]["loss"]


def test_evaluations_repeat_and_their_batches_differ():
    model, losses = compiled(autoencoder(), loss="mse"), []
    note = LambdaCallback(on_eval_step_end=lambda run: losses.append(run.logs["loss"]))
    first, second = (model.evaluate([(X, X)] * 2, callbacks=[note], verbose=False) for _ in range(2))
    assert first == second and losses[0] != losses[1]


def test_features_are_cached_only_before_the_noise():
    options = {"model": lambda: autoencoder(256, 2), "options": {"trainable": "last.*"}}
    cached, plain = (trained(cache_features=flag, **options) for flag in (True, False))
    assert_same(cached[0], plain[0], 1e-4)
    assert_same(cached[1], plain[1], 1e-4)


def test_activations_that_are_computed_again_have_the_same_noise():
    x = normal(2048, 8)
    options = {"model": lambda: autoencoder(16, 8), "x": x, "y": x, "batch_size": 2048, "validation_data": None}
    whole = trained(**options)[0]
    small = trained(options={"memory_budget": int(0.7 * whole._session.last_step.need)}, **options)[0]
    assert "activations" in (plan := small._session.last_step.plan.describe(2048)) and "whole" not in plan
    assert_same(small, whole, 1e-5)


@pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")
def test_the_steps_are_one_program():
    assert_steps_are_one_program(compiled(autoencoder(), loss="mse"), X, X)


def test_a_training_export_draws_too(tmp_path):
    trained()[0].export(tmp_path / "step.ms", training=True)
    stored = Model.load(tmp_path / "step.ms")
    stored.learning_rate = 0
    assert stored.train_step(X[:8], X[:8]) != stored.train_step(X[:8], X[:8])


KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda shape: jax.random.normal(KEY, shape), stats.norm()),
        (lambda shape: jax.random.uniform(KEY, shape), stats.uniform()),
        (lambda shape: jax.random.uniform(KEY, shape, minval=-1, maxval=2), stats.uniform(-1, 3)),
        (lambda shape: jax.random.gumbel(KEY, shape), stats.gumbel_r()),
    ],
)
def test_jax_functions_draw_for_each_example(draw, distribution):
    assert_follows(Model.from_jax(lambda p, x: x + draw(x.shape), {}, X)(ZEROS), distribution)
    with pytest.raises(ModelError, match="a row for each example"):
        Model.from_jax(lambda p, x: x @ draw((8, 8)), {}, X)
