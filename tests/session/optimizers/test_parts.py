"""Optimizers that are composed of parts, and the one update kernel that they become."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mstrain import ModelError, kernels
from mstrain.ops import OPS
from mstrain.ops.axes import UPDATE
from mstrain.ops.registry import Op
from mstrain.session.optimizers.base import OptimizerChain, OptimizerPart, Slot, slot_name
from mstrain.session.optimizers.named import NAMED_OPTIMIZERS, ApplyRule, LearningRate
from mstrain.session.programs import lowering
from tests.models import assert_same, cnn, compiled, examples
from tests.session.optimizers.test_optimizers import follow

X, Y = examples(12, (2, 6, 6))


@dataclass(frozen=True)
class ClipByGlobalNorm(OptimizerPart):
    limit: float

    def apply(self, update):
        add, limit = update.builder.add, update.builder.constant(self.limit)
        squares = [add("Reduce", add("Square", gradient), kind="sum") for gradient in update.gradients.values()]
        scale = add("Div", limit, add("Maximum", add("Sqrt", add("AddN", *squares)), limit))
        update.gradients = {weight: add("Mul", gradient, scale) for weight, gradient in update.gradients.items()}


@dataclass(frozen=True)
class AverageWeights(OptimizerPart):
    share: float

    def slots(self, store, weights):
        return [Slot(slot_name("average", weight), store.read(weight), weight) for weight in weights]

    def apply(self, update):
        add, share = update.builder.add, update.builder.constant(self.share)
        for weight in update.gradients:
            average = update.variable_like(weight, slot_name("average", weight))
            distance = add("Sub", update.next_values[weight], average)
            update.next_values[average] = add("Add", average, add("Mul", distance, share))


def lowered_step(model):
    session = model._session
    return lowering.lower(session.specs.for_batch(session.goal, session.check(X, Y).types))


@pytest.fixture
def model(monkeypatch):
    parts = ClipByGlobalNorm(0.05), NAMED_OPTIMIZERS["momentum"], AverageWeights(0.25)
    monkeypatch.setitem(NAMED_OPTIMIZERS, "composed", OptimizerChain("composed", parts))
    return compiled(cnn(norm=False), "composed", learning_rate=0.5)


def test_a_chain_of_parts_follows_optax(model):
    other = compiled(cnn(norm=False), "sgd")
    judge = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(0.5, 0.9))
    weights = averages = {name: other.get_weights()[name] for name in other.trainable_names}
    state = judge.init(weights)
    for _ in range(3):
        model.train_step(X, Y)
        gradients = other.gradients(X, Y)
        assert np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values())) > 0.05
        changes, state = judge.update(gradients, state)
        weights = optax.apply_updates(weights, changes)
        averages = optax.incremental_update(weights, averages, 0.25)
        other.set_weights(weights)
    assert_same(model, other, 1e-6)
    for name, average in averages.items():
        np.testing.assert_allclose(model.get_optimizer_state()[f"optimizer/average/{name}"], average, atol=1e-6)


@pytest.mark.skipif(not kernels.enabled(), reason="needs the CPU kernels")
def test_all_parts_share_one_pass_over_the_weights(model):
    graph = lowered_step(model)
    (update,) = (node for node in graph.nodes if node.op == "KernelUpdate")
    assert set(update.outputs) == set(graph.updates.values())
    assert len(update.outputs) == 3 * len(model.trainable_names)
    # The scalars are the rate, the momentum, the clipping's scale and the average's share.
    assert sorted(update.attrs["rule"].is_scalar) == [False] * 4 + [True] * 4


def test_a_new_rule_is_one_op_and_one_row(monkeypatch, tmp_path):
    def rmsprop(weight, gradient, rate, v, alpha, epsilon):
        v = alpha * v + (1 - alpha) * gradient * gradient
        return weight - rate * gradient / (jnp.sqrt(v) + epsilon), v

    traits = {"axes": UPDATE, "state": ("weight", "v"), "scalars": ("rate", "alpha", "epsilon")}
    parts = LearningRate(), ApplyRule("RMSprop", ("v",), {"alpha": 0.99, "epsilon": 1e-8})
    monkeypatch.setitem(OPS, "RMSprop", Op("RMSprop", rmsprop, **traits))
    monkeypatch.setitem(NAMED_OPTIMIZERS, "rmsprop", OptimizerChain("rmsprop", parts))
    model = compiled(cnn(norm=False), "rmsprop", learning_rate=0.01)
    for _ in range(3):
        model.train_step(X, Y)
    assert_same(model, follow(compiled(cnn(norm=False), "sgd"), optax.rmsprop(0.01, 0.99, eps_in_sqrt=False)), 2e-5)
    assert "RMSprop" not in {node.op for node in lowered_step(model).nodes} or not kernels.enabled()
    with pytest.raises(ModelError, match=r"\(RMSprop\): Lite has no such op"):
        model.export(tmp_path / "step.ms", training=True)
