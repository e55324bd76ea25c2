"""`mstrain.Optimizer` beside the other features. `tests/extended/test_optimizers.py` holds its rules against PyTorch."""

import copy
import pickle

import numpy as np
import pytest

from mstrain import LoRA, Model, ModelError, Optimizer
from mstrain.callbacks import EarlyStopping, LambdaCallback
from tests.formats.ms.training import assert_goes_on_training
from tests.models import assert_same, cnn, compiled, examples, linear, mlp
from tests.session.optimizers.test_transformation import needs_kernels, step_of, text_model

X, Y = examples(12)
GROUPS = {"*.bias": {"weight_decay": 0}, "fc1.*": {"rate_scale": 0.5, "betas": (0.8, 0.9)}}
RECIPE = Optimizer("adamw", weight_decay=0.1, clip_norm=0.1, groups=GROUPS, ema=0.9)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adamm", {}, "Did you mean 'adam'"),
        ("adam", {"momentum": 0.9}, "momentum: 'adam' has no such option. It applies to 'sgd', 'momentum'"),
        ("adamw", {"nesterov": False}, "nesterov: 'adamw' has no such option"),
        ("sgd", {"betas": (0.9, 0.99)}, "betas: 'sgd' has no such option"),
        ("sgd", {"nesterov": True}, "nesterov: it needs a momentum above 0"),
        ("adam", {"betas": (0.9, 1)}, "betas: expected a number of at least 0 and below 1"),
        ("adam", {"betas": 0.9}, "betas: expected two numbers"),
        ("adam", {"weight_decay": -1}, "weight_decay: expected a finite number at least 0"),
        ("adam", {"clip_norm": 0}, "clip_norm: expected a number above 0"),
        ("adam", {"ema": 1}, "ema: expected a number of at least 0 and below 1"),
        ("adam", {"ema": True}, "ema: expected a number"),
        ("adam", {"groups": ["*.bias"]}, "groups: expected a dict"),
        ("adam", {"groups": {"*": 0.1}}, r"groups\['\*'\]: expected a dict"),
        ("adam", {"groups": {"*": {"lr": 0.1}}}, "expected options among .* rate_scale, got 'lr'"),
        ("adam", {"groups": {"*": {"clip_norm": 1}}}, "got 'clip_norm'"),
        ("momentum", {"nesterov": True, "groups": {"*": {"momentum": 0}}}, "needs a momentum"),
        (
            "adam",
            {"groups": {"fc.bais": {}}},
            "groups: the pattern 'fc.bais' matches no weight. Did you mean 'fc.bias'",
        ),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compiled(linear(), Optimizer(name, **options))


def test_defaults_make_no_other_optimizer():
    assert Optimizer("AdamW", weight_decay=0.01, betas=[0.9, 0.999], groups={}) == Optimizer("adamw")
    assert str(Optimizer("adamw", weight_decay=0.01)) == "adamw"
    assert eval(repr(RECIPE)) == RECIPE


def test_a_group_may_hold_weights_that_are_frozen_for_now():
    grouped = compiled(mlp(), Optimizer("sgd", groups={"fc1.*": {"rate_scale": 0.1}}), trainable="fc2.*")
    plain = compiled(mlp(), "sgd", trainable="fc2.*")
    assert grouped.train_step(X, Y) == plain.train_step(X, Y)
    assert_same(grouped, plain)


def test_a_new_rate_reaches_every_group():
    model = compiled(linear(), Optimizer("sgd", groups={"*.bias": {"rate_scale": 0.25}}))
    model.learning_rate = 2
    before, gradients = model.get_weights(), model.gradients(X, Y)
    model.train_step(X, Y)
    rates = {"fc.weight": 2, "fc.bias": 0.5}
    assert_same(model, {name: before[name] - rate * gradients[name] for name, rate in rates.items()}, 1e-6)


@needs_kernels
def test_many_groups_take_no_more_kernels_than_one():
    def kernels_for(groups):
        model = compiled(cnn(depth=6, norm=False), Optimizer("adamw", clip_norm=1, groups=groups, ema=0.9))
        return sorted(node.op for node in step_of(model, *examples(4, (2, 6, 6))).nodes)

    many = {f"conv{layer}.*": {"rate_scale": 0.9**layer, "weight_decay": layer / 10} for layer in range(1, 7)}
    assert kernels_for(many) == kernels_for({"conv*": {"rate_scale": 0.5}})


@needs_kernels
def test_clipping_reads_each_gradient_once_and_keeps_a_table_sparse():
    x, y = np.random.default_rng(0).integers(20, size=(4, 5)), np.arange(4) % 3
    optimizer = Optimizer("adam", weight_decay=0.1, clip_norm=0.01, ema=0.5)
    model, dense = compiled(text_model(), optimizer), compiled(text_model(), optimizer)
    for _ in range(3):
        model.train_step(x, y)
        dense.apply_gradients(dense.gradients(x, y))
    assert_same(model, dense, 1e-6)
    nodes = step_of(model, x, y).nodes
    checked = [name for node in nodes if node.op == "KernelCheckFinite" for name in node.inputs]
    assert len(checked) == len(set(checked))
    assert "KernelTableUpdate" in {node.op for node in nodes}


def test_the_norm_of_many_and_of_large_gradients():
    model = compiled(cnn(width=128, depth=23), Optimizer("sgd", clip_norm=100), learning_rate=1)
    weights, rng = model.get_weights(), np.random.default_rng(0)
    gradients = {name: rng.standard_normal(weights[name].shape, np.float32) for name in model.trainable_names}
    norm = np.sqrt(sum(np.square(gradient, dtype=np.float64).sum() for gradient in gradients.values()))
    model.set_weights({name: 0 * gradient for name, gradient in gradients.items()})
    model.apply_gradients(gradients)
    moved = model.get_weights()
    for name, gradient in gradients.items():
        np.testing.assert_allclose(moved[name], -100 / norm * gradient, rtol=2e-6)


def test_a_norm_that_overflows_clips_to_zero_and_a_nan_skips_the_step():
    model = compiled(linear(), Optimizer("sgd", clip_norm=1, ema=0.5))
    before = model.get_weights()
    model.apply_gradients({name: np.full_like(value, 1e30) for name, value in before.items()})
    state = model.get_optimizer_state()
    assert state["optimizer/updates"] == 1
    with pytest.warns(RuntimeWarning, match="not finite"):
        model.apply_gradients(before | {"fc.bias": np.float32([0, np.nan, 0])})
    assert_same(model, before)
    assert_same(model.get_optimizer_state(), state)


def test_micro_batches_are_clipped_as_a_whole():
    x, y = examples(64, (2, 24, 24))
    optimizer = Optimizer("sgd", clip_norm=0.01, ema=0.5)
    whole = compiled(cnn(16, 2, 24, norm=False), optimizer, learning_rate=1)
    parts = compiled(cnn(16, 2, 24, norm=False), optimizer, learning_rate=1, memory_budget="2MB")
    for model in (whole, parts) * 2:
        model.train_step(x, y)
    assert parts._session.last_step.plan.micro_batch_size < 64
    assert_same(parts, whole, 1e-6)


def fitted(folder=None, epochs=3, optimizer=RECIPE, callbacks=(), **options):
    model = compiled(mlp(dropout=0.2, norm=True), optimizer, learning_rate=0.05, **options)
    saving = {"checkpoint": folder, "checkpoint_every": 1} if folder else {}
    model.fit(X, Y, epochs=epochs, batch_size=4, callbacks=callbacks, verbose=False, **saving)
    return model


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_run_resumes_bit_for_bit_and_only_with_its_options(accumulate, tmp_path):
    stop = LambdaCallback(on_train_step_end=lambda run: run.epoch == 1 and run.request_stop())
    fitted(tmp_path, callbacks=[stop], accumulate=accumulate)
    for option in ({"clip_norm": 0.2}, {"ema": 0.8}, {"groups": dict(reversed(GROUPS.items()))}):
        with pytest.raises(ValueError, match=r"belongs to another run(.|\n)*optimizer: "):
            fitted(tmp_path, optimizer=Optimizer(**vars(RECIPE) | option), accumulate=accumulate)
    resumed, whole = fitted(tmp_path, accumulate=accumulate), fitted(accumulate=accumulate)
    assert_same(resumed, whole)
    assert_same(resumed.get_optimizer_state(), whole.get_optimizer_state())


@pytest.mark.parametrize("options", [{}, {"lora": LoRA(2)}, {"trainable": "fc2.*"}, {"precision": "bfloat16"}])
def test_what_evaluate_scored_is_what_is_shipped(options, tmp_path):
    model = fitted(**options)
    name = model.trainable_names[-1]
    assert not np.allclose(model.get_weights()[name], model.get_optimizer_state()[f"optimizer/unaveraged/{name}"])
    model.export(tmp_path / "model.onnx")
    model.save_weights(tmp_path / "weights.npz")
    loaded = compiled(mlp(norm=True), **options)
    loaded.load_weights(tmp_path / "weights.npz")
    others = compiled(Model.load(tmp_path / "model.onnx")), loaded, compiled(copy.deepcopy(model), "sgd")
    for other in others:
        np.testing.assert_allclose(other(X), model.predict(X), atol=1e-5)
        assert other.evaluate(X, Y, verbose=False) == pytest.approx(model.evaluate(X, Y, verbose=False), rel=1e-5)


def test_averaging_leaves_the_course_of_training_alone():
    # Adam would magnify the rounding that is all the gradient of a bias before BatchNorm.
    averaged, plain = (fitted(optimizer=Optimizer("momentum", clip_norm=0.1, ema=ema)) for ema in (0.9, None))
    state = averaged.get_optimizer_state()
    trained = {name: state.get(f"optimizer/unaveraged/{name}", value) for name, value in averaged.get_weights().items()}
    assert_same(trained, plain, 1e-6)
    assert_same(averaged.gradients(X, Y), plain.gradients(X, Y), 1e-5)


def test_training_goes_on_from_weights_that_were_changed():
    model = fitted()
    twin, state = pickle.loads(pickle.dumps(model)), model.get_optimizer_state()
    model.set_weights(model.get_weights() | {"fc2.bias": np.ones(3)})
    assert_same(model.get_optimizer_state(), state | {"optimizer/unaveraged/fc2.bias": np.ones(3)})
    model.set_weights(twin.get_weights())
    model.set_optimizer_state(state)
    assert model.train_step(X, Y) == twin.train_step(X, Y)
    assert_same(model, twin)


def test_early_stopping_restores_the_average_that_validation_scored():
    model, held_out = compiled(mlp(norm=True), RECIPE, learning_rate=0.3), (X, (Y + 1) % 3)
    history = model.fit(X, Y, epochs=6, validation_data=held_out, callbacks=[EarlyStopping(patience=9)], verbose=False)
    assert model.evaluate(*held_out, verbose=False)["loss"] == min(history["val_loss"]) < history["val_loss"][-1]


def test_weights_that_are_set_between_two_fits_of_a_run_hold(tmp_path):
    model = fitted(tmp_path, epochs=1, optimizer=Optimizer("sgd", ema=0.5, groups={"fc2.bias": {"rate_scale": 0}}))
    model.set_weights({"fc2.bias": np.ones(3)})
    model.fit(X, Y, epochs=2, batch_size=4, checkpoint=tmp_path, verbose=False)
    np.testing.assert_array_equal(model.get_weights()["fc2.bias"], 1)


def test_the_average_is_refused_in_a_training_graph(tmp_path):
    with pytest.raises(ModelError, match="cannot hold `ema`"):
        fitted().export(tmp_path / "step.ms", training=True)


@pytest.mark.parametrize(
    "options",
    [
        {"name": "momentum", "nesterov": True, "weight_decay": 0.1, "groups": {"fc.bias": {"momentum": 0.5}}},
        {"name": "adam", "weight_decay": 0.1, "clip_norm": 0.05, "epsilon": 0.01},
        {"name": "adamw", "clip_norm": 0.05, "groups": {"fc.*": {"rate_scale": 0.1, "betas": (0.5, 0.9)}}},
    ],
)
def test_a_training_graph_carries_the_other_options(options, tmp_path):
    model = compiled(cnn(), Optimizer(**options), learning_rate=0.05)
    batches = [examples(4, (2, 6, 6), seed=seed) for seed in range(3)]
    stored = assert_goes_on_training(model, batches, tmp_path / "step.ms")
    # Another batch size differentiates the graph afresh, and keeps the file's optimizer.
    x, y = examples(5, (2, 6, 6))
    for _ in range(3):
        assert stored.train_step(x.transpose(0, 2, 3, 1), y) == pytest.approx(model.train_step(x, y), rel=1e-5)
