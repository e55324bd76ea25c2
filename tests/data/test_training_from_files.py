from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.preprocessing import StandardScaler

import mstrain
from mstrain.callbacks import LambdaCallback
from mstrain.data import CsvFile, ImageFolder, NumpyFile
from mstrain.data.batches import Arrays, Indexed
from tests.helpers import LITE

DIGITS = Path(__file__).parents[2] / "examples" / "digits.ms"


@pytest.fixture
def photos(tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(24, 12, 12), dtype=np.uint8)):
        (tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / "ab"[number % 2] / f"{number}.png")
    return tmp_path / "photos"


def fitted(*data, **options):
    model = mstrain.Model.load(DIGITS).replace_head(2)
    model.compile("adam", "cross_entropy")
    history = model.fit(*data, epochs=3, batch_size=6, validation_split=0.25, verbose=False, **options)
    return dict(history), model.get_weights()


def test_a_folder_trains_as_its_arrays_do(photos):
    data = ImageFolder(photos).bind(mstrain.Model.load(DIGITS).inputs, {})
    np.testing.assert_equal(fitted(data), fitted(*data.take(np.arange(24))))


def test_augmented_images_resume_exactly(photos, tmp_path):
    data = ImageFolder(photos, flip=True, random_crop=True)
    stop = LambdaCallback(on_train_step_end=lambda run: (run.epoch, run.step) == (1, 1) and run.request_stop())
    fitted(data, checkpoint=tmp_path / "run", callbacks=[stop])
    np.testing.assert_equal(fitted(data, checkpoint=tmp_path / "run", callbacks=[LambdaCallback()]), fitted(data))


@pytest.mark.parametrize("split", [0.25, None])
def test_scales_are_those_of_the_rows_that_train(tmp_path, split):
    def linear():
        model = mstrain.Model.from_jax(lambda w, x: x @ w["w"], {"w": np.ones((2, 1), np.float32)}, x[:2])
        model.compile("sgd", "mse", learning_rate=0.01)
        return model

    x, y = np.random.default_rng(0).lognormal(3, 1, (16, 2)).astype(np.float32), np.arange(16, dtype=np.float32)
    np.savetxt(tmp_path / "rows.csv", np.c_[x, y], delimiter=",", header="a,b,label")
    options = {"epochs": 2, "validation_split": split, "verbose": False}
    batches = Indexed(Arrays((x,), y), len(x))
    rows = next((batches.split(split)[0] if split else batches).epoch()).y.astype(int)
    assert len(rows) == (12 if split else 16)

    model, judge, scaled = linear(), linear(), StandardScaler().fit(x[rows].astype(float)).transform(x.astype(float))
    history = model.fit(CsvFile(tmp_path / "rows.csv", standardize=True), **options)
    assert dict(history) == {name: pytest.approx(logs) for name, logs in judge.fit(scaled, y, **options).items()}
    model.export(tmp_path / "model.ms")
    shipped = mstrain.Model.load(tmp_path / "model.ms")
    np.testing.assert_allclose(shipped.metadata["table"]["mean"], x[rows].mean(0), rtol=1e-6)
    np.testing.assert_allclose(shipped.predict(CsvFile(tmp_path / "rows.csv")), judge.predict(scaled), atol=1e-5)


def test_files_mean_the_same_to_an_export_that_takes_channels_last(tmp_path):
    rng = np.random.default_rng(0)
    x, weights = rng.random((4, 5, 2, 3), np.float32), {"w": rng.random((2, 5, 2, 3), np.float32)}
    model = mstrain.Model.from_jax(lambda w, x: jax.lax.conv(x, w["w"], (1, 1), "VALID").mean((2, 3)), weights, x)
    np.savetxt(tmp_path / "rows.csv", np.c_[x.reshape(4, -1), [0, 1, 0, 1]], delimiter=",")
    np.save(tmp_path / "x.npy", x)
    model.compile("sgd", "cross_entropy")
    model.fit(CsvFile(tmp_path / "rows.csv", 31), verbose=False)
    with pytest.warns(UserWarning, match="NHWC"):
        model.export(tmp_path / "model.ms")
    shipped = mstrain.Model.load(tmp_path / "model.ms")
    for data in (CsvFile(tmp_path / "rows.csv"), NumpyFile(tmp_path / "x.npy")):
        np.testing.assert_allclose(shipped.predict(data), model.predict(x), rtol=1e-5)


def test_a_table_is_refused_where_moved_channels_would_go_unnoticed(tmp_path):
    x = np.ones((2, 3, 3, 3), np.float32)
    model = mstrain.Model.from_jax(lambda w, x: jax.lax.conv(x, w["w"], (1, 1), "VALID"), {"w": x}, x)
    np.savetxt(tmp_path / "rows.csv", x.reshape(2, -1), delimiter=",")
    with pytest.raises(ValueError, match="cannot tell which axis"):
        model.predict(CsvFile(tmp_path / "rows.csv"))


def test_pandas_frames_work_as_they_are():
    model = mstrain.Model.load(LITE / "mlp_adam.ms")
    x, y = np.random.default_rng(0).random((16, model.inputs[0].shape[1])), np.arange(16) % 2
    index = np.arange(16)[::-1]
    want = mstrain.Model.load(LITE / "mlp_adam.ms").fit(x, y, verbose=False)
    assert model.fit(pd.DataFrame(x, index), pd.Series(y, index), verbose=False) == want
