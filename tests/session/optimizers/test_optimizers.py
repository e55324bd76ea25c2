import jax
import numpy as np
import optax
import pytest

from mstrain.session.programs import program
from tests.models import assert_same, cnn, compiled, examples, linear, mlp

X, Y = examples(12, (2, 6, 6))


def follow(model, transformation, steps=3):
    """The weights after `steps` steps of optax, outside the model."""
    weights = {name: model.get_weights()[name] for name in model.trainable_names}
    state = transformation.init(weights)
    for _ in range(steps):
        changes, state = transformation.update(model.gradients(X, Y), state, weights)
        weights = optax.apply_updates(weights, changes)
        model.set_weights(weights)
    return model


@pytest.mark.parametrize(
    ("optimizer", "rate", "judge"),
    [
        ("SGD", 0.1, optax.sgd(0.1)),
        ("momentum", optax.linear_schedule(0.1, 0.0, 4), optax.sgd(optax.linear_schedule(0.1, 0.0, 4), 0.9)),
        (None, None, optax.adam(0.001)),
        (
            "adamw",
            lambda step: 0.1 if step < 1 else 0.02,
            optax.adamw(optax.piecewise_constant_schedule(0.1, {1: 0.2}), weight_decay=0.01),
        ),
        (optax.adafactor(0.1, min_dim_size_to_factor=2), None, optax.adafactor(0.1, min_dim_size_to_factor=2)),
    ],
)
def test_optimizers_follow_optax(optimizer, rate, judge):
    model = compiled(cnn(norm=False), optimizer, learning_rate=rate)
    for _ in range(3):
        model.train_step(X, Y)
    assert_same(model, follow(compiled(cnn(norm=False), "sgd"), judge), 2e-5)


def test_gradients_change_nothing_and_applying_them_is_a_step():
    apart, together = compiled(cnn(norm=False)), compiled(cnn(norm=False))
    before = apart.get_weights()
    gradients = apart.gradients(X, Y)
    assert_same(apart, before)
    with pytest.raises(ValueError, match=r"got none for \['conv1.weight'\]"):
        apart.apply_gradients({name: gradients[name] for name in ("fc.weight", "fc.bias")})
    apart.apply_gradients(gradients)
    together.train_step(X, Y)
    assert_same(apart, together, 1e-6)


def test_accumulated_batches_equal_one_and_the_remainder_is_applied():
    (x, y), weights = examples(11), np.arange(1, 12)
    parts, whole = compiled(mlp(), accumulate=2), compiled(mlp())
    parts.fit(x, y, batch_size=4, epochs=2, shuffle=False, sample_weight=weights, verbose=False)
    whole.fit(x, y, batch_size=8, epochs=2, shuffle=False, sample_weight=weights, verbose=False)
    assert_same(parts, whole, 1e-6)
    assert parts.get_optimizer_state()["optimizer/updates"] == 4


def test_state_moves_to_another_model_and_nothing_compiles_again(monkeypatch):
    first, second = compiled(cnn()), compiled(cnn())
    first.train_step(X, Y)
    second.train_step(-X, Y)
    monkeypatch.setattr(program, "compile_spec", None)
    first.learning_rate = 0.05
    state = first.get_optimizer_state()
    assert state["optimizer/m/conv1.weight"].shape == (8, 2, 3, 3)
    second.set_weights(first.get_weights())
    second.set_optimizer_state(state)
    assert second.learning_rate == 0.05
    assert first.train_step(X, Y) == second.train_step(X, Y)
    assert_same(first, second)


def test_a_written_rate_replaces_a_schedule():
    model = compiled(linear(), "sgd", learning_rate=optax.linear_schedule(1.0, 0.0, 4))
    model.train_step(*examples())
    assert model.learning_rate == 0.75
    model.learning_rate = 0.01
    model.train_step(*examples())
    assert model.learning_rate == 0.01
    with pytest.raises(ValueError, match="learning_rate: expected a finite number at least 0"):
        model.learning_rate = -1
    with pytest.raises(ValueError, match="expected a finite number at least 0"):
        model.set_optimizer_state({"optimizer/learning_rate": -1})


def test_an_optax_transformation_owns_its_rate_unless_it_is_injected():
    with pytest.raises(ValueError, match="inject_hyperparams"):
        compiled(linear(), optax.sgd(0.1), learning_rate=0.2)
    model = compiled(linear(), optax.sgd(0.1))
    with pytest.raises(ValueError, match="owns its rate"):
        model.learning_rate = 0.2
    model.compile(
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.inject_hyperparams(optax.sgd)(0.1)), "cross_entropy"
    )
    assert model.learning_rate == 0.1
    model.learning_rate, before = 0, model.get_weights()
    model.train_step(*examples())
    assert_same(model, before)


def test_compile_starts_afresh_and_a_refusal_changes_nothing():
    model = compiled(linear())
    model.train_step(*examples())
    state, weights = model.get_optimizer_state(), model.get_weights()
    with pytest.raises(ValueError, match=r"the pattern 'fc.wieght' matches no weight. Did you mean 'fc.weight'\?"):
        model.compile("sgd", "mse", trainable=["fc.wieght"])
    assert_same(model.get_optimizer_state(), state)
    model.compile("adam", "cross_entropy")
    assert not model.get_optimizer_state()["optimizer/m/fc.bias"].any()
    assert_same(model, weights)


def _mean_of_examples():
    return optax.stateless(lambda grads, params: jax.tree.map(lambda each: each.mean(0), grads))


def _private():
    return optax.contrib.dpsgd(0.5, 1e6, 0.0, 0)


@pytest.mark.parametrize(
    "make",
    [
        _private,
        lambda: optax.MultiSteps(optax.chain(_private(), optax.adam(0.1)), 2),
        lambda: optax.masked(_private(), {"fc.weight": True, "fc.bias": False}),
        lambda: optax.chain(_mean_of_examples(), optax.adam(0.1)),
        lambda: optax.masked(_mean_of_examples(), {"fc.weight": True, "fc.bias": False}),
    ],
)
@pytest.mark.filterwarnings('ignore:"seed" is deprecated')  # optax 0.2.5 passes it itself
def test_a_transformation_that_wants_each_examples_gradient_is_refused(make):
    with pytest.raises(ValueError, match=r"optimizer: .* each example's gradient"):
        compiled(linear(), make())


@pytest.mark.parametrize(
    "name", ["adafactor", "adagrad", "fromage", "lamb", "lars", "lion", "novograd", "rprop", "sign_sgd", "sm3"]
)
def test_a_transformation_with_norms_or_factors_is_not_taken_for_one(name):
    assert compiled(linear(), getattr(optax, name)(0.1)).trainable_names == ("fc.weight", "fc.bias")
