"""`Objective`: the function's code, its data, and the models that it runs."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mstrain import LoRA, Objective, Optimizer, kernels
from mstrain.data import NumpyFile
from mstrain.metrics import Metric
from mstrain.session.programs import compiler
from mstrain.session.programs.lowering import lower
from mstrain.session.programs.schedule import schedule
from mstrain.session.programs.spec import Goal
from mstrain.session.training.feature_cache import FeatureCache
from tests.helpers import op_types
from tests.models import Sketch, assert_same, cnn, compiled, examples, linear, mlp

X, Y = examples(12)
QUIET = {"verbose": False}


def trained_by(function, model=None, optimizer="sgd", **options):
    return compiled(model or linear(), optimizer, Objective(function), **options)


def entropy(net, batch):
    return optax.softmax_cross_entropy_with_integer_labels(net(batch[0]), batch[1])


def imitating(teacher):
    return lambda net, x: jnp.square(net(x) - net.call(teacher, x) - 1).mean(1)


def drift(net, x):
    return jnp.square(net(x) - net.reference(x) - 1).mean(1)


def gap(first, second):
    return np.square(first - second - 1).mean()


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (-3 * jax.lax.lgamma(gradient + 3),))


def scanned(net, x):
    return jax.lax.scan(lambda total, row: (jnp.tanh(total + row), total.sum()), jnp.ones(3), net(x))[1]


def stopped_loop(net, x):
    y = net(x)
    return y * jax.lax.while_loop(lambda z: z.max() > 0.1, lambda z: z / 2, jax.lax.stop_gradient(y))


def noisy(net, x):
    keep = jax.random.bernoulli(jax.random.PRNGKey(1), 0.5, x.shape)
    return net(jnp.where(keep, x / 0.5, 0) + jax.random.normal(jax.random.key(0), x.shape)) ** 2


CODE = {
    "custom_vjp": lambda net, x: reversed_gradient(net(x)) ** 2,
    "stop_gradient": lambda net, x: net(x) * jax.lax.stop_gradient(net(2 * x)),
    "scan": scanned,
    "while": stopped_loop,
    "random": noisy,
    "complex": lambda net, x: jnp.abs(jnp.fft.rfft(net(x)) * (1 + 2j)),
    "no op": lambda net, x: jnp.linalg.slogdet(net(x).T @ net(x))[1] + jax.scipy.special.gammaln(net(x) ** 2 + 1),
    "rounded": lambda net, x: net(x) * x.astype(jnp.bfloat16).astype(jnp.float32)[:, :3],
    "jit": lambda net, x: jax.jit(lambda x: jax.checkpoint(lambda x: net(x) ** 2)(x))(x),
    "other sizes": lambda net, x: net(jnp.concatenate([x, x[:5] ** 2])).sum(1) * net(x[:1])[0, 0],
}


@pytest.mark.parametrize("name", CODE)
def test_any_jax_code_gets_the_gradients_that_jax_gives(name):
    model = trained_by(CODE[name])

    def loss(weights):
        return CODE[name](lambda x: x @ weights["fc.weight"].T + weights["fc.bias"], jnp.asarray(X)).mean()

    value, expected = jax.value_and_grad(loss)(model.get_weights())
    assert_same(dict(sorted(model.gradients(X).items())), expected, 1e-4)
    assert model.train_step(X) == pytest.approx(float(value), rel=1e-5)


REFUSED = {
    "inside jax.vmap": lambda net, x: jax.vmap(lambda row: net(row[None])[0])(x),
    "inside jax.grad": lambda net, x: jax.grad(lambda x: net(x).sum())(x),
    "inside scan": lambda net, x: jax.lax.map(net, x[None])[0],
    "inside cond": lambda net, x: jax.lax.cond(x[0, 0] > 0, net, lambda x: x[:, :3], x),
    "no call of net": lambda net, x: net.reference(x),
    "float losses": lambda net, x: (net(x), x),
    r"net: input 'x': expected shape \(batch, 4\)": lambda net, x: net(x[:, :3]),
    "one array for each of the inputs": lambda net, x: net(x, x),
    "expected a Model": lambda net, x: net.call(x),
    "got uint8": lambda net, x: net(x.astype(np.uint8)),
    "every example with every other": lambda net, x: net(x)[:, :1] - x[:, 0],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_function_that_cannot_train_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        trained_by(REFUSED[message]).fit(X, **QUIET)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "bfloat16"}], ids=str)
def test_it_trains_as_the_named_loss_does(options):
    data = {"batch_size": 5, "sample_weight": np.arange(12.0), "class_weight": [1, 2, 3], "validation_data": (X, Y)}
    options = options | {"metrics": ["accuracy"], "learning_rate": 0.1}
    ours, named = trained_by(entropy, mlp(0.3, norm=True), **options), compiled(mlp(0.3, norm=True), "sgd", **options)
    logs, expected = (model.fit(X, Y, **data, **QUIET) for model in (ours, named))
    tolerance = 2e-2 if "precision" in options else 1e-5
    for key in ("loss", "accuracy", "val_loss", "val_accuracy"):
        assert logs[key] == pytest.approx(expected[key], rel=tolerance)
    assert_same(ours, named, tolerance)


def test_batches_keep_their_structure():
    seen = []

    def note(net, batch):
        seen.append(jax.tree.map(lambda leaf: leaf.shape[1:], batch))
        return net(next(leaf for leaf in jax.tree.leaves(batch) if leaf.ndim == 2)).sum(1)

    row = (4,)
    cases = [
        ((X,), row),
        ((X, Y), (row, ())),
        (((X, X, Y),), (row, row, ())),
        (({"x": X},), {"x": row}),
        ((({"b": X}, {"a": X}), {"kind": Y}), (({"b": row}, {"a": row}), {"kind": ()})),
        (([X, X],), row),
        (([[X, X, X]],), (row, row, row)),
        (([{"x": X, "label": Y}],), {"x": row, "label": ()}),
        ((iter([([X, X], Y)]),), ((row, row), ())),
    ]
    for arguments, expected in cases:
        model = trained_by(note)
        assert model.evaluate(*arguments, **QUIET)["loss"] == pytest.approx(model.predict(X).sum(1).mean(), rel=1e-5)
        assert seen[-1] == expected


def test_lists_of_different_lengths_arrive_padded_with_zeros():
    sketch = Sketch(ids=("length",))
    model = sketch.model(sketch.add("Gather", sketch.weight("table", 5, 3), "ids"))
    left, right = ([np.arange(length) % 4 + 1 for length in lengths] for lengths in ((2, 5, 3, 40, 7), (9, 1, 4, 2, 2)))

    def match(net, batch):
        first, second = ((net(ids) * (ids > 0)[..., None]).sum(1) for ids in batch)
        return (first * second).sum(1)

    table = trained_by(match, model, learning_rate=0).get_weights()["table"]
    expected = pytest.approx(np.mean([table[a].sum(0) @ table[b].sum(0) for a, b in zip(left, right)]), rel=1e-5)
    assert model.fit((left, right), batch_size=2, **QUIET)["loss"][0] == expected
    assert model.train_step((left, right)) == expected


def test_lookups_of_several_passes_share_one_sparse_gradient():
    sketch = Sketch(ids=("length",))
    model = sketch.model(sketch.add("Gather", sketch.weight("table", 200, 3), "ids"))
    batch = tuple(np.random.default_rng(0).integers(9, size=(4, length)) for length in (2, 3, 5))

    def product(net, batch):
        return jnp.prod(jnp.stack([net(ids).sum(1) for ids in batch]), 0).mean()

    table = trained_by(product, model, learning_rate=1).get_weights()["table"]
    expected = table - jax.grad(lambda table: product(lambda ids: table[ids], batch))(table)
    session = model._session
    step = lower(session.specs.for_batch(Goal.TRAIN, session.check(batch, None).types))
    assert "KernelSegmentSum" not in op_types(step)
    model.train_step(batch)
    assert_same(model, {"table": expected}, 1e-5)


def test_a_loader_needs_no_labels(tmp_path):
    np.savez(tmp_path / "rows.npz", x=X)
    model = trained_by(lambda net, x: net(x).sum(1))
    loss = model.evaluate(NumpyFile(tmp_path / "rows.npz"), **QUIET)["loss"]
    assert loss == pytest.approx(model.predict(X).sum(1).mean(), rel=1e-5)


def test_validation_data_has_the_form_of_the_training_data():
    model = trained_by(lambda net, batch: net(batch[0]).sum(1) * batch[2])
    logs = model.fit((X, X, Y), validation_data=(X, X, Y), **QUIET)
    assert logs["val_loss"] == pytest.approx([np.mean(model.predict(X).sum(1) * Y)], rel=1e-5)
    assert len(model.fit((X, X, Y), validation_split=0.25, **QUIET)["val_loss"]) == 1


class Largest(Metric):
    def clear(self):
        self.value = 0.0

    def update(self, y_pred, y):
        self.value = max(self.value, y_pred[np.arange(len(y)), y].max())

    def eval(self):
        return self.value


def test_metrics_judge_the_first_pass():
    model = trained_by(lambda net, batch: net(batch["x"]) * net(-batch["x"]), metrics=["accuracy", Largest()])
    logs, scores = model.evaluate({"x": X, "label": Y}, **QUIET), model.predict(X)
    assert logs["accuracy"] == pytest.approx(np.mean(scores.argmax(1) == Y))
    assert logs[Largest().name] == pytest.approx(scores[np.arange(12), Y].max())
    with pytest.raises(ValueError, match=r"metrics: .* need labels"):
        model.fit({"x": X}, **QUIET)


def test_bad_data_is_refused_before_any_step():
    sketch = Sketch(ids=(2,))
    model = sketch.model(sketch.add("Gather", sketch.weight("table", 5, 3), "ids"))
    before, ids = model.get_weights(), np.zeros((12, 2), int)
    wrong = ids.copy()
    wrong[5] = 5
    trained_by(lambda net, batch: (net(batch[0]) * net(ids=batch[1])).sum(), model)
    with pytest.raises(ValueError, match=r"batch\[1\].*expected ids from 0 to 4, got 5"):
        model.fit((ids, wrong), batch_size=4, shuffle=False, **QUIET)
    with pytest.raises(ValueError, match="expected ids from 0 to 4, got 5"):
        trained_by(lambda net, batch: net(jnp.concatenate(batch)), copy.copy(model)).train_step((ids, wrong))
    with pytest.raises(ValueError, match="one row for each example"):
        model.fit((ids, ids[:5]), **QUIET)
    with pytest.raises(ValueError, match=r"sample_weight: .* gives a scalar"):
        model.fit((ids, ids), sample_weight=np.ones(12), **QUIET)
    assert_same(model, before)


def test_each_pass_and_key_draws_anew_and_frozen_models_do_not():
    def difference(function, model):
        return trained_by(lambda net, x: jnp.abs(function(net, x)).mean(1) + 0 * net(x)[:, 0], model, learning_rate=0)

    assert difference(lambda net, x: net(x) - net(x), mlp(0.5)).train_step(X) > 0.01
    teacher = mlp(0.5, norm=True)
    assert difference(lambda net, x: net.call(teacher, x) - net.reference(x), mlp(0.5, True)).train_step(X) < 1e-6

    def noise(net, x):
        return jax.random.normal(net.random_key(), x.shape) - jax.random.normal(net.random_key(), x.shape)

    first, again, other = (
        difference(noise, linear()).fit(X, epochs=2, seed=seed, **QUIET)["loss"] for seed in (0, 0, 1)
    )
    assert first == again
    assert len({*first, *other, 0}) == 5


def test_the_teacher_is_read_as_it_is_now():
    teacher = mlp(norm=True)
    model = trained_by(imitating(teacher), learning_rate=0)

    def check():
        assert model.train_step(X) == pytest.approx(gap(model.predict(X), teacher.predict(X)), rel=1e-5)

    check()
    teacher.set_weights({"fc2.bias": np.full(3, 5.0)})
    check()
    compiled(teacher, learning_rate=0.1, lora=LoRA(rank=2)).fit(X, Y, epochs=3, **QUIET)
    check()
    assert list(model.get_weights()) == ["fc.weight", "fc.bias"]


def test_a_model_that_calls_itself_gets_its_averaged_weights():
    model = linear()
    trained_by(
        lambda net, x: jnp.square(net.call(model, x)) + 0 * net(x), model, Optimizer("adamw", weight_decay=9, ema=0.5)
    )
    for _ in range(3):
        expected = np.square(model.predict(X)).mean()
        assert model.train_step(X) == pytest.approx(expected, rel=1e-5)


def test_the_reference_stays_and_shares_frozen_weights():
    model = trained_by(drift, mlp(norm=True), learning_rate=0.1, lora=LoRA(rank=2))
    start = model.predict(X)
    model.fit(X, epochs=2, **QUIET)
    kept = {name.removeprefix("reference/") for name in model._network.store.values if name.startswith("reference/")}
    assert kept == set(model.trainable_names)
    model.set_weights({"fc2.bias": np.full(3, 5.0)})
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each.evaluate(X, **QUIET)["loss"] == pytest.approx(gap(model.predict(X), start), rel=1e-5)


def test_a_checkpoint_restores_the_reference_of_its_run(tmp_path):
    whole, parted = (trained_by(drift, learning_rate=0.1) for _ in range(2))
    whole.fit(X, epochs=4, **QUIET)
    parted.fit(X, epochs=2, checkpoint=tmp_path, **QUIET)
    trained_by(drift, parted, learning_rate=0.1).fit(X, epochs=4, checkpoint=tmp_path, **QUIET)
    assert_same(parted, whole)


def test_no_reference_is_kept_for_a_function_without_one():
    model = trained_by(entropy)
    model.train_step(X, Y)
    assert not any(name.startswith("reference/") for name in model._network.store.values)


def test_a_checkpoint_of_another_function_or_teacher_is_refused(tmp_path):
    def fit(teacher, scale):
        model = trained_by(lambda net, x: scale * imitating(teacher)(net, x))
        model.fit(X, epochs=2, checkpoint=tmp_path, **QUIET)

    teacher = mlp()
    fit(teacher, 2)
    with pytest.raises(ValueError, match="objective's code"):
        fit(teacher, 3)
    teacher.set_weights({"fc2.bias": np.ones(3)})
    with pytest.raises(ValueError, match="called models"):
        fit(teacher, 2)


def test_a_pickle_takes_its_teacher_along():
    model = trained_by(imitating(mlp()))
    model.train_step(X)
    twins = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    assert [twin.train_step(X) for twin in twins] == [model.train_step(X)] * 2


def test_the_compile_cache_tells_functions_and_teachers_apart(monkeypatch):
    built, build = [], compiler._build
    monkeypatch.setattr(compiler, "_build", lambda *arguments: built.append(1) or build(*arguments))

    def step(teacher, scale):
        model = trained_by(lambda net, x: scale * imitating(teacher)(net, x))
        expected = scale * gap(model.predict(X), teacher.predict(X))
        built.clear()
        assert model.train_step(X) == pytest.approx(expected, rel=1e-5)
        return len(built)

    other = linear()
    other.set_weights({"fc.bias": np.ones(3)})
    assert [step(linear(), 7), step(other, 7), step(other, 8), step(linear(ending="tanh"), 8)] == [1, 0, 1, 1]


IMAGES = examples(12, (2, 16, 16))[0]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_teachers_outputs_are_cached(scaled, monkeypatch):
    rows, put = [], FeatureCache.put
    monkeypatch.setattr(FeatureCache, "put", lambda self, key, row: rows.append(len(row)) or put(self, key, row))
    teacher = cnn(32, depth=2, size=16)

    def relate(net, x):
        x = x / len(x) if scaled else x
        ours, theirs = net(x), net.call(teacher, x)
        return jnp.square(ours @ ours.T - theirs @ theirs.T).mean()

    cached, plain = (trained_by(relate, cnn(size=16), learning_rate=0.1) for _ in range(2))
    cached.fit(IMAGES, epochs=3, batch_size=8, **QUIET)
    plain.fit(IMAGES, epochs=3, batch_size=8, cache_features=False, **QUIET)
    assert set(rows) == {3 * 4}
    assert scaled or len(rows) == len(IMAGES)
    assert_same(cached, plain, 1e-5)


def test_a_budget_splits_only_independent_examples():
    teacher = cnn(size=16)

    def apart(net, x):
        return imitating(teacher)(net, x) / len(x)

    def coupled(net, x):
        return jax.nn.logsumexp(net(x) @ net(-x).T, axis=1)

    def model(function, **options):
        return trained_by(function, cnn(16, depth=2, size=16, norm=False), learning_rate=0.1, **options)

    free = model(apart)
    loss = free.train_step(IMAGES)
    budget = free._session.last_step.need // 3
    tight = model(apart, memory_budget=budget)
    assert tight.train_step(IMAGES) == pytest.approx(loss, rel=1e-5)
    assert "micro-batches" in tight.summary()
    assert_same(tight, free, 1e-5)
    with pytest.raises(ValueError, match="Micro-batches would not give the same result"):
        model(coupled, memory_budget=budget).train_step(IMAGES)


def test_usual_arithmetic_leaves_the_step_one_program():
    if not kernels.enabled():
        pytest.skip("needs the kernels")
    teacher = mlp()

    def everything(net, batch):
        x = batch[0]
        left, right = (z / jnp.linalg.norm(z, axis=1, keepdims=True) for z in (net(x), net(-x)))
        soft = optax.losses.kl_divergence(jax.nn.log_softmax(left), jax.nn.softmax(net.call(teacher, x)))
        matched = optax.softmax_cross_entropy_with_integer_labels(left @ right.T, jnp.arange(len(x)))
        return soft + matched + entropy(net, batch) - jax.nn.log_sigmoid((left - net.reference(x)).sum(1))

    session = trained_by(everything, mlp())._session
    parts = schedule(lower(session.specs.for_batch(Goal.TRAIN, session.check(X, Y).types))).parts
    assert [[node.op for node in part.nodes] for part in parts[1:-1] if hasattr(part, "nodes")] == []


def test_divergence_is_traced_through_computed_inputs():
    model = trained_by(lambda net, x: jnp.square(net(x[:, ::-1] * 1e4)), learning_rate=1e30)
    with pytest.raises(FloatingPointError), pytest.warns(RuntimeWarning):
        model.fit(X, batch_size=4, epochs=2, **QUIET)
