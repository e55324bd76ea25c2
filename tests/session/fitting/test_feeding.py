"""The forms that data comes in, and the faults that are found before the first step."""

import numpy as np
import pytest
from PIL import Image

import mstrain
from mstrain.callbacks import LambdaCallback
from mstrain.data import CsvFile, ImageFolder, NumpyFile

RNG = np.random.default_rng(0)
NO_STEP = LambdaCallback(on_train_step_begin=lambda run: pytest.fail("a step was taken"))


def linear(width):
    weights = RNG.normal(size=(width, 2)).astype(np.float32)
    model = mstrain.Model.from_jax(lambda w, x: x @ w["w"], {"w": weights}, np.zeros((2, width), np.float32))
    model.compile("sgd", "cross_entropy", learning_rate=0.0)
    return model, weights


@pytest.mark.parametrize("container", [list, tuple])
def test_dict_batches_in_a_list_are_a_stream(container):
    (model, weights), x, y = linear(4), RNG.normal(size=(4, 4)), np.array([0, 1, 1, 0])
    batches = container([{"x": x[:2], "labels": y[:2]}, {"x": x[2:], "labels": y[2:]}])
    logits = x @ weights
    want = pytest.approx(np.mean(np.logaddexp(*logits.T) - logits[np.arange(4), y]), rel=1e-5)
    history = model.fit(batches, validation_data=batches, verbose=False)
    assert history["loss"][0] == want and history["val_loss"][0] == want
    for stream in (batches, container({"x": batch["x"]} for batch in batches)):
        np.testing.assert_allclose(model.predict(stream), logits, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "peak"), [("int16", 16000), (">i2", 1), ("int8", 60), ("int32", 2**30), ("int64", 16000)]
)
def test_integer_sound_is_refused(dtype, peak, tmp_path):
    (model, weights), wave = linear(160), (np.sin(np.arange(160) / 5) * peak).astype(dtype)[None]
    np.save(tmp_path / "wave.npy", wave)
    for x in (wave, NumpyFile(tmp_path / "wave.npy"), [(wave, [0])]):
        with pytest.raises(ValueError, match=f"expected floats, got {np.dtype(dtype).name}"):
            model.predict(x)
    as_it_is = model.predict(NumpyFile(tmp_path / "wave.npy", normalize="none"))
    np.testing.assert_allclose(as_it_is, wave @ weights, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "width", "high"), [("int16", 4, 900), ("int8", 160, 2), ("int64", 160, 900)])
def test_counts_and_masks_are_no_sound(dtype, width, high):
    (model, weights), x = linear(width), RNG.integers(high, size=(2, width)).astype(dtype)
    np.testing.assert_allclose(model.predict(x), x @ weights, rtol=1e-3)


@pytest.mark.parametrize(
    ("usual", "stray", "message"),
    [
        ("01", "7", r"expected classes from 0 to 1, got 7\. See .*rows.csv, row 39"),
        ("01", "0.5", r"got 0.5\. See .*rows.csv, row 39"),
        (["elm", "oak"], "ash", r"3 classes\. The rarest is 'ash', with 1 of the labels: see .*rows.csv, row 39"),
    ],
)
def test_a_stray_label_is_named_by_its_row(usual, stray, message, tmp_path):
    labels = [stray if row == 37 else usual[row % 2] for row in range(50)]
    (tmp_path / "rows.csv").write_text("a,label\n" + "".join(f"{row % 7},{text}\n" for row, text in enumerate(labels)))
    with pytest.raises(ValueError, match=message):
        linear(1)[0].fit(CsvFile(tmp_path / "rows.csv"), callbacks=[NO_STEP], verbose=False)


def test_a_stray_label_in_an_array_is_named_by_its_index():
    with pytest.raises(ValueError, match=r"got 2\. See y\[3\]"):
        linear(1)[0].fit(np.ones((5, 1)), [0, 1, 0, 2, 1], verbose=False)


def test_damaged_images_are_listed_together_before_training(tmp_path):
    for number in range(80):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(RNG.integers(256, size=(32, 32), dtype=np.uint8)).save(
            tmp_path / "ab"[number % 2] / f"{number}.jpg"
        )
    (tmp_path / "a/0.jpg").write_bytes(b"")
    (tmp_path / "a/8.jpg").write_bytes(b"<html>Not found</html>")
    (tmp_path / "b/9.jpg").write_bytes((tmp_path / "b/9.jpg").read_bytes()[:-200])
    model, data = linear(16)[0], ImageFolder(tmp_path)
    listing = r"(?s)3 of the 80 images cannot be read.*a/0\.jpg.*a/8\.jpg.*b/9\.jpg"
    with pytest.raises(ValueError, match=listing):
        model.predict(data)
    Image.new("L", (8, 8)).save(tmp_path / "a/0.jpg")
    with pytest.raises(ValueError, match=r"(?s)2 of the 80 images.*a/8\.jpg.*b/9\.jpg"):
        model.fit(data, callbacks=[NO_STEP], verbose=False)
