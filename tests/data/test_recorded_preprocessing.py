"""What a model records reaches frames, arrays and streams, or they are refused."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.preprocessing import StandardScaler

import mstrain
from mstrain.data import CsvFile, ImageFolder, NumpyFile, Rows

RNG = np.random.default_rng(0)
RAW = RNG.normal([1000, -40, 3], [100, 5, 0.2], (24, 3))
SCALED = StandardScaler().fit_transform(RAW)
KINDS = np.array(["elm", "oak"] * 12)
Y = np.arange(24) % 2
FRAME = pd.DataFrame(RAW, columns=["Mass", "Cold", "Girth"])
WEIGHTS = RNG.normal(size=(3, 2)).astype(np.float32)


def linear(weights=WEIGHTS):
    example = np.zeros((2, len(weights)), np.float32)
    model = mstrain.Model.from_jax(lambda w, x: x @ w["w"], {"w": weights}, example)
    model.compile("sgd", "cross_entropy", learning_rate=0.0)
    return model


def loss_of(logits):
    return pytest.approx(np.mean(np.logaddexp(*logits.T) - logits[np.arange(len(logits)), Y]), rel=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    FRAME.assign(kind=KINDS).to_csv(folder / "rows.csv", index=False)
    np.savez(folder / "raw.npz", x=RAW, y=Y)
    np.savez(folder / "scaled.npz", x=SCALED, y=Y)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    model = linear()
    model.fit(CsvFile(folder / "rows.csv", standardize=True), verbose=False)
    return model


SHUFFLED = FRAME.assign(remark="fine").iloc[:, ::-1].rename(columns=str.upper)
FORMS = {
    "frame": lambda folder: (FRAME, Y),
    "frame in another order, with text labels": lambda folder: (SHUFFLED, pd.Series(KINDS)),
    "frame with its labels": lambda folder: (FRAME.assign(kind=KINDS), None),
    "frame without names": lambda folder: (pd.DataFrame(RAW), list(KINDS)),
    "raw file": lambda folder: (NumpyFile(folder / "raw.npz"), None),
    "scaled file": lambda folder: (NumpyFile(folder / "scaled.npz"), None),
    "scaled array": lambda folder: (SCALED, Y),
    "raw rows": lambda folder: (Rows(RAW, standardize=True), Y),
    "scaled frame": lambda folder: (Rows(pd.DataFrame(SCALED, columns=FRAME.columns), standardize=False), Y),
    "stream of frames": lambda folder: ([(SHUFFLED, KINDS)], None),
    "stream of raw rows": lambda folder: (Rows([{"rows": RAW, "label": Y}], standardize=True), None),
}


@pytest.mark.parametrize("form", FORMS)
def test_scales_columns_and_classes_reach_every_form(model, folder, form):
    x, y = FORMS[form](folder)
    np.testing.assert_allclose(model.predict(x), SCALED @ WEIGHTS, atol=1e-4)
    assert model.evaluate(x, y, verbose=False)["loss"] == loss_of(SCALED @ WEIGHTS)
    before = repr(model.metadata)
    history = model.fit(x, y, validation_data=x if y is None else (x, y), verbose=False)
    assert history["loss"][0] == loss_of(SCALED @ WEIGHTS) and history["val_loss"][0] == loss_of(SCALED @ WEIGHTS)
    assert repr(model.metadata) == before


def test_one_row_is_enough_where_the_scales_are_telling(model):
    for x in (FRAME[:1], SCALED[:1]):
        np.testing.assert_allclose(model.predict(x), SCALED[:1] @ WEIGHTS, atol=1e-4)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (RAW, "look unscaled.*standardize=True"),
        ([(RAW, Y)], "look unscaled"),
        (pd.DataFrame(SCALED, columns=FRAME.columns), "look scaled already.*standardize=False"),
        (FRAME.drop(columns="Cold"), "the columns 'Cold', which the frame lacks"),
        (FRAME.assign(mass=1.0), "2 columns are called 'Mass'"),
    ],
)
def test_what_would_be_misread_is_refused(model, x, message):
    with pytest.raises(ValueError, match=message):
        model.predict(x)


def test_scales_near_1_leave_every_form_in_doubt(folder):
    model = linear()
    model.metadata["table"] = {"columns": list(FRAME.columns), "mean": [0.1] * 3, "std": [1.1] * 3}
    for x in (SCALED, pd.DataFrame(SCALED, columns=FRAME.columns), NumpyFile(folder / "scaled.npz")):
        with pytest.raises(ValueError, match=r"may be scaled already, or not.*standardize"):
            model.predict(x)
    told = model.predict(NumpyFile(folder / "scaled.npz", standardize=True))
    np.testing.assert_allclose(told, (SCALED - 0.1) / 1.1 @ WEIGHTS, atol=1e-5)


def test_a_frame_records_its_columns_classes_and_scales(folder):
    model = linear()
    model.fit(Rows(FRAME, standardize=True), KINDS, verbose=False)
    assert model.metadata["classes"] == ["elm", "oak"]
    np.testing.assert_allclose(model.predict(CsvFile(folder / "rows.csv")), SCALED @ WEIGHTS, atol=1e-4)
    plain = linear()
    plain.fit(FRAME / 1000, Y, verbose=False)
    np.testing.assert_allclose(plain.predict(SHUFFLED), RAW @ WEIGHTS, rtol=1e-4)


def test_pixels_in_memory_are_normalised_as_the_model_records(tmp_path):
    pixels = RNG.integers(256, size=(2, 16), dtype=np.uint8)
    for name, row in zip("ab", pixels):
        (tmp_path / name).mkdir()
        Image.fromarray(row.reshape(4, 4)).save(tmp_path / name / "1.png")
    weights = RNG.normal(size=(16, 2)).astype(np.float32)
    model = linear(weights)
    model.fit(ImageFolder(tmp_path, normalize="signed"), verbose=False)
    for x in (pixels, pixels / 127.5 - 1, [(pixels, [0, 1])]):
        np.testing.assert_allclose(model.predict(x), (pixels / 127.5 - 1) @ weights, atol=1e-5)
    with pytest.raises(ValueError, match=r"normalize='signed'.*Give pixels as uint8"):
        model.predict(pixels.astype(np.float32))
