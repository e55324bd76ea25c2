"""Programs that call the kernels without XLA."""

import copy
import weakref

import numpy as np
import pytest

from mstrain import kernels
from mstrain.session.programs import disk_cache
from mstrain.session.programs.direct import DirectExecutable, _address
from tests.models import assert_same, compiled, examples, mlp

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")

X, Y = examples(6)


def by_xla(model, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSTRAIN_KERNELS", "xla")
        twin = mlp()
        twin.set_weights(model.get_weights())
        return twin(x)


def test_it_follows_the_weights_and_keeps_none_alive():
    model = compiled(mlp(), learning_rate=0.1)
    first = model(X)
    (program,) = model._network._programs.items.values()
    assert isinstance(program.main, DirectExecutable)
    model.train_step(X, Y)
    np.testing.assert_allclose(model(X), by_xla(model, X), atol=1e-5)
    replaced = [weakref.ref(model._network.store.values[name]) for name in program.main.read]
    model.set_weights(mlp().get_weights())
    assert replaced and not any(array() is not None for array in replaced)
    np.testing.assert_array_equal(model(X), first)


def test_steps_overwrite_nothing_that_the_caller_was_given():
    model = compiled(mlp(norm=True), learning_rate=0.1)
    model.train_step(X, Y)
    assert isinstance(model._session.last_step.program.main, DirectExecutable)
    weights, twin = model.get_weights(), copy.deepcopy(model)
    kept = {name: array.copy() for name, array in weights.items()}
    model.set_weights(weights)
    losses = [model.train_step(X, Y) for _ in range(3)]
    assert_same(weights, kept)
    assert_same(twin, kept)
    assert [twin.train_step(X, Y) for _ in range(3)] == losses


def test_steps_with_and_without_xla_take_turns(monkeypatch):
    def losses(model):
        for count in (6, 4, 6, 4, 6):
            with monkeypatch.context() as patch:
                if count == 4 and model is mixed:
                    patch.setattr(DirectExecutable, "serves", lambda graph: False)
                    patch.setattr(disk_cache, "load", lambda key: None)
                    patch.setattr(disk_cache, "save", lambda key, entry: None)
                yield model.train_step(X[:count], Y[:count])

    mixed, direct = compiled(mlp(norm=True)), compiled(mlp(norm=True))
    assert list(losses(mixed)) == list(losses(direct))
    assert_same(mixed, direct)


def test_addresses_are_numpys():
    for array in (X, X[2:], np.zeros(()), np.frombuffer(X.tobytes(), np.uint8)):
        assert _address(array) == array.ctypes.data


def test_inputs_may_have_any_strides_and_outputs_are_the_callers_own():
    model, x = mlp(), X.copy()
    first = model(x)
    kept = first.copy()
    for same in (
        np.asfortranarray(X),
        X.repeat(2, 1)[:, ::2],
        X.astype(">f4"),
        np.frombuffer(X.tobytes(), "f4").reshape(X.shape),
    ):
        np.testing.assert_array_equal(model(same), kept)
    x[:] = x[::-1].copy()
    np.testing.assert_array_equal(model(x), kept[::-1])
    np.testing.assert_array_equal(first, kept)
    assert first.flags.writeable
    x.resize((9, 4), refcheck=False)


def test_the_callers_denormals_survive():
    mlp()(X)
    assert np.float32(1e-38) / np.float32(100) > 0
