"""Which files in a folder are checkpoints, which run they belong to, and what they hold."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mstrain import LoRA, Model
from mstrain.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from mstrain.data import Dataset, NumpyFile
from mstrain.session.fitting.checkpoints import CheckpointDirectory
from tests.models import Sketch, assert_same, compiled, linear, mlp
from tests.session.fitting.resumable import X, Y, at_step, train
from tests.session.fitting.test_checkpoints import Crash, contents, crash

FIXTURES = Path(__file__).parents[2] / "fixtures"


def fit(model, folder, epochs=2, data=(X, Y), **options):
    model.fit(*data, epochs=epochs, checkpoint=folder, **{"batch_size": 11, "verbose": False} | options)
    return model


def fresh():
    return compiled(linear(), learning_rate=0.05)


def assert_refused(match, model, folder, *arguments, **options):
    files, weights = contents(folder), model.get_weights()
    with pytest.raises(ValueError, match=f"(?s)belongs to another run.*{match}"):
        fit(model, folder, *arguments, **options)
    assert contents(folder) == files
    assert_same(model, weights)


@pytest.mark.parametrize("pattern", ["checkpoint-{epoch}.npz", "checkpoint-{epoch:08}.npz"])
def test_weights_that_a_callback_saves_in_the_folder_stay(pattern, tmp_path):
    for epochs in (3, 5):
        model = fit(fresh(), tmp_path, epochs, callbacks=[ModelCheckpoint(tmp_path / pattern)])
    assert_same(model, fit(fresh(), None, 5))
    for epoch in range(1, 6):
        with np.load(tmp_path / pattern.format(epoch=epoch)) as saved:
            assert list(saved) == list(model.get_weights())


def test_a_users_files_stay_whatever_their_names(tmp_path):
    names = ["lock", "checkpoint-3.npz", ".checkpoint-notes.partial", "checkpoint-00000001.npz.bak"]
    for name in names:
        (tmp_path / name).write_text("mine")
    (tmp_path / "checkpoint-00000001.npz").mkdir()
    np.savez(tmp_path / "checkpoint-00000002.npz", mine=[1])
    fit(fresh(), tmp_path, 1)
    (link := tmp_path / "checkpoint-00000000.npz").symlink_to("checkpoint-00000003.npz")
    (leftover := tmp_path / ".checkpoint-00000004.npz.0123abcd.partial").touch()
    assert_same(fit(fresh(), tmp_path, 4), fit(fresh(), None, 4))
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * len(names)
    assert sorted(int(path.name[11:19]) for path in tmp_path.glob("checkpoint-0*.npz")) == [0, 1, 2, 5, 6]
    assert (link.is_symlink(), leftover.exists()) == (True, False)


def test_an_unreadable_file_is_a_damaged_checkpoint_only_where_a_run_has_been(tmp_path):
    (mine := tmp_path / "checkpoint-00000001.npz").write_text("mine")
    fit(fresh(), tmp_path, 3)
    assert mine.read_text() == "mine"
    for path in tmp_path.glob("*.npz"):
        path.write_text("garbage")
    with pytest.raises(ValueError, match="every checkpoint is damaged"):
        fit(fresh(), tmp_path, 3)


def test_other_starting_weights_are_refused(tmp_path):
    fit(fresh(), tmp_path)
    other = fresh()
    other.set_weights({"fc.bias": [1, 2, 3]})
    assert_refused("starting weights: their values differ", other, tmp_path)
    assert_refused("starting weights: their values differ", other, tmp_path, 4)


def test_the_runs_own_result_may_go_on(tmp_path):
    loaded = fresh()
    loaded.set_weights(fit(fresh(), tmp_path).get_weights())
    assert_same(fit(loaded, tmp_path, 3), fit(fresh(), None, 3))
    assert_same(fit(fresh(), tmp_path, 4), fit(fresh(), None, 4))


def test_one_model_goes_on_after_a_fit_a_crash_and_a_compile_and_its_script_can_run_again(tmp_path):
    model = fit(fresh(), tmp_path, 1, callbacks=[EarlyStopping()])
    with pytest.raises(Crash):
        fit(model, tmp_path, 3, callbacks=[EarlyStopping(), LambdaCallback(on_train_step_end=crash)])
    fit(model, tmp_path, 3, callbacks=[EarlyStopping(patience=9, restore_best_weights=False)])
    fit(compiled(model, learning_rate=0.05), tmp_path, 4, callbacks=[EarlyStopping(patience=9)])
    assert_same(model, fit(fresh(), None, 4))
    assert_same(model, fit(fresh(), tmp_path, 4, callbacks=[EarlyStopping(patience=9)]))


def test_training_outside_the_run_is_not_undone(tmp_path):
    model = fit(fresh(), tmp_path)
    model.train_step(X[:11], Y[:11])
    assert_refused("has trained outside that run", model, tmp_path, 3)


@pytest.mark.parametrize("compiles_again", [False, True])
def test_a_fit_with_nothing_to_train_keeps_weights_that_were_set(compiles_again, tmp_path):
    model = fit(fresh(), tmp_path)
    model.set_weights({"fc.bias": [9, 0, 0]})
    if compiles_again:
        compiled(model, learning_rate=0.05)
    assert fit(model, tmp_path).get_weights()["fc.bias"].tolist() == [9, 0, 0]
    assert fit(model, tmp_path, 3).get_weights()["fc.bias"][0] > 8


def test_a_model_with_another_constant_table_is_refused(tmp_path):
    def model(means):
        s = Sketch(x=(4,))
        return compiled(s.model(s.dense(s.add("Sub", "x", s.store("means", np.float32(means))), "fc", 4, 3)))

    assert "means" not in fit(model([1, 2, 3, 4]), tmp_path).trainable_names
    assert_refused("their values differ, as in 'means'", model([1, 2, 3, 5]), tmp_path)


class Own(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def take(self, indices, rng=None):
        return self.x[indices], self.y[indices]


def as_file(x, y, folder):
    np.savez(path := folder / f"{len(list(folder.iterdir()))}.npz", x=x, y=y)
    return {"data": [NumpyFile(path)]}


FORMS = {
    "arrays": lambda x, y, folder: {"data": (np.asfortranarray(x), y)},
    "a loader": as_file,
    "an own data set": lambda x, y, folder: {"data": [Own(x, y)]},
    "a list of batches": lambda x, y, folder: {"data": [[(x[:11], y[:11]), (x[11:], y[11:])]], "batch_size": None},
    "validation data": lambda x, y, folder: {"validation_data": (x, y)},
    "sample weights": lambda x, y, folder: {"sample_weight": np.abs(x[:, 2]) + y},
}


@pytest.mark.parametrize("form", FORMS)
def test_other_examples_or_labels_are_refused(form, tmp_path):
    folder, changed = tmp_path / "run", X.copy()
    changed[7, 2] += 0.001
    fit(fresh(), folder, **FORMS[form](X, Y, tmp_path))
    for x, y in ((changed, Y), (X, 2 - Y)):
        assert_refused("(data|weights): the.* differ", fresh(), folder, **FORMS[form](x, y, tmp_path))
    same = FORMS[form](X.copy(), Y.copy(), tmp_path)
    assert_same(fit(fresh(), folder, 3, **same), fit(fresh(), None, 3, **same))


def test_a_data_set_with_its_own_chance_resumes(tmp_path):
    class Noisy(Own):
        noise = np.random.default_rng(0)

        def take(self, indices, rng=None):
            return self.x[indices] + self.noise.random(dtype=np.float32), self.y[indices]

    fit(fresh(), tmp_path, data=[Noisy(X, Y)])
    assert fit(fresh(), tmp_path, 3, data=[Noisy(X, Y)]).get_optimizer_state()["optimizer/updates"] == 6


@pytest.mark.parametrize("options", [{"trainable": "fc2.*"}, {"lora": LoRA(2)}])
def test_frozen_weights_are_not_stored(options, tmp_path):
    model = fit(compiled(mlp(), **options), tmp_path)
    assert CheckpointDirectory(tmp_path).load().state["variables"].keys() & model.get_weights().keys() == set(
        model.trainable_names
    )
    assert_same(fit(compiled(mlp(), **options), tmp_path, 3), fit(compiled(mlp(), **options), None, 3))


def test_a_frozen_weight_that_a_callback_has_set_is_stored(tmp_path):
    def run(folder, epochs):
        change = LambdaCallback(
            on_train_epoch_end=lambda run: run.epoch or run.model.set_weights({"fc1.bias": np.ones(8)})
        )
        return fit(compiled(mlp(), trainable="fc2.*"), folder, epochs, callbacks=[change])

    run(tmp_path, 1)
    run(tmp_path, 2)
    assert_same(run(tmp_path, 3), run(None, 3))


@pytest.fixture(params=[1, 2])
def samples(request, tmp_path):
    """Release 0.1.0 wrote those of version 1. Other processors round differently, so ends agree only closely."""
    return shutil.copytree(FIXTURES / f"checkpoint-v{request.param}", tmp_path / "samples")


def test_a_sample_that_stopped_within_an_epoch_resumes(samples):
    model, history, steps = train(samples / "full", extra=[at_step(7, crash)])
    whole, whole_history, _ = train(None)
    assert steps == 15
    np.testing.assert_allclose(history["loss"], whole_history["loss"], rtol=1e-3)
    np.testing.assert_allclose(model.get_weights()["fc2.weight"], whole.get_weights()["fc2.weight"], atol=1e-3)
    assert_same(train(samples / "full")[0], model)


def test_a_sample_of_a_head_in_float16_resumes(samples):
    def head():
        return compiled(mlp(norm=True), trainable="fc2.*", precision="float16", learning_rate=0.05)

    other = head()
    other.set_weights({"fc1.bias": np.ones(8)})
    assert_refused("frozen weights: their values differ", other, samples / "head")
    resumes = LambdaCallback(on_train_epoch_begin=lambda run: run.epoch < 2 and crash(run))
    assert_same(fit(head(), samples / "head", 4, callbacks=[resumes]), fit(head(), None, 4), 1e-3)
    assert len(contents(samples / "head")) == 2


def test_a_transfer_model_that_is_built_again_resumes(tmp_path):
    def model():
        return compiled(Model.transfer(mlp(), 3))

    fit(model(), tmp_path)
    assert_same(fit(model(), tmp_path, 3), fit(model(), None, 3))
