"""Optimizers that are composed of parts, and the one update kernel that they become."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mstrain import ModelError, Optimizer, kernels
from mstrain.ops import OPS
from mstrain.ops.axes import UPDATE
from mstrain.ops.registry import Op
from mstrain.session.optimizers.named import RULES
from mstrain.session.optimizers.options import DEFAULTS
from mstrain.session.optimizers.parts import ApplyRule
from mstrain.session.programs import lowering
from tests.models import assert_same, cnn, compiled, examples
from tests.session.optimizers.test_optimizers import follow

X, Y = examples(12, (2, 6, 6))


def lowered_step(model):
    session = model._session
    return lowering.lower(session.specs.for_batch(session.goal, session.check(X, Y).types))


@pytest.fixture
def model():
    return compiled(cnn(norm=False), Optimizer("momentum", clip_norm=0.05, ema=0.75), learning_rate=0.5)


def test_a_chain_of_parts_follows_optax(model):
    other = compiled(cnn(norm=False), "sgd")
    judge = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(0.5, 0.9))
    weights = averages = {name: other.get_weights()[name] for name in other.trainable_names}
    state = judge.init(weights)
    for share in (1, 0.25, 0.25):
        model.train_step(X, Y)
        gradients = other.gradients(X, Y)
        assert np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values())) > 0.05
        changes, state = judge.update(gradients, state)
        weights = optax.apply_updates(weights, changes)
        averages = optax.incremental_update(weights, averages, share)
        other.set_weights(weights)
    for name, average in averages.items():
        np.testing.assert_allclose(model.get_weights()[name], average, atol=1e-6)
        np.testing.assert_allclose(
            model.get_optimizer_state()[f"optimizer/unaveraged/{name}"], weights[name], atol=1e-6
        )


@pytest.mark.skipif(not kernels.enabled(), reason="needs the CPU kernels")
def test_all_parts_share_one_pass_over_the_weights(model):
    graph = lowered_step(model)
    update, share = (node for node in graph.nodes if node.op == "KernelUpdate")
    assert {*update.outputs, *share.outputs} == set(graph.updates.values())
    assert len(update.outputs) == 3 * len(model.trainable_names)
    # The scalars are the rate, the momentum, the clipping's scale and the average's share.
    assert sorted(update.attrs["rule"].is_scalar) == [False] * 4 + [True] * 4


def test_a_new_rule_is_one_op_and_one_row(monkeypatch, tmp_path):
    def rmsprop(weight, gradient, rate, v, alpha, epsilon):
        v = alpha * v + (1 - alpha) * gradient * gradient
        return weight - rate * gradient / (jnp.sqrt(v) + epsilon), v

    traits = {"axes": UPDATE, "state": ("weight", "v"), "scalars": ("rate", "alpha", "epsilon")}
    monkeypatch.setitem(OPS, "RMSprop", Op("RMSprop", rmsprop, **traits))
    monkeypatch.setitem(DEFAULTS, "rmsprop", {"epsilon": 1e-8})
    monkeypatch.setitem(
        RULES, "rmsprop", lambda own, usual: [ApplyRule("RMSprop", ("v",), {"alpha": 0.99, "epsilon": own["epsilon"]})]
    )
    model = compiled(cnn(norm=False), "rmsprop", learning_rate=0.01)
    for _ in range(3):
        model.train_step(X, Y)
    assert_same(model, follow(compiled(cnn(norm=False), "sgd"), optax.rmsprop(0.01, 0.99, eps_in_sqrt=False)), 2e-5)
    assert "RMSprop" not in {node.op for node in lowered_step(model).nodes} or not kernels.enabled()
    with pytest.raises(ModelError, match=r"\(RMSprop\): Lite has no such op"):
        model.export(tmp_path / "step.ms", training=True)
