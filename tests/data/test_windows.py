import pickle
import tracemalloc
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import mstrain
from mstrain.callbacks import LambdaCallback
from mstrain.data import Rows, Windows
from mstrain.data.batches import Indexed
from tests.data.loading import everything, takes

VALUES = np.random.default_rng(0).normal([10, -200, 0], [1, 30, 5], (60, 3)).round(2)
KINDS = np.repeat(["sit", "walk", "run"], 20)
TIMES = [datetime(2024, 1, 30, 3) + timedelta(hours=hour) for hour in range(60)]


def frame(**columns):
    return pd.DataFrame(columns | dict(zip("abc", VALUES.T)))


def cut(values, length):
    return sliding_window_view(values, length, axis=0).swapaxes(1, -1).astype(np.float32)


def linear(x_shape, y_shape, loss="mse"):
    def forward(weights, x):
        return (x.reshape(len(x), -1) @ weights["w"]).reshape(len(x), *y_shape)

    weights = {"w": np.random.default_rng(1).normal(0, 0.1, (np.prod(x_shape), np.prod(y_shape))).astype(np.float32)}
    model = mstrain.Model.from_jax(forward, weights, np.zeros((2, *x_shape), np.float32))
    model.compile("adam", loss)
    return model


@pytest.mark.parametrize("source", ["file", "frame", "index", "array"])
def test_files_frames_and_arrays_give_the_same_windows(tmp_path, source):
    table = frame(when=TIMES, kind=KINDS)
    table.to_csv(tmp_path / "rows.csv", index=False)
    tables = {"file": tmp_path / "rows.csv", "frame": table, "index": table.set_index("when"), "array": VALUES}
    data = Windows(tables[source], 8, stride=3, label=KINDS if source == "array" else None)
    x, y = everything(data)
    np.testing.assert_array_equal(x, cut(VALUES, 8)[::3])
    assert [data.classes[number] for number in y] == list(KINDS[7::3])
    np.testing.assert_equal(everything(pickle.loads(pickle.dumps(data))), (x, y))


SPELLINGS = {
    "timestamp": lambda time: time.isoformat(),
    "recorded": lambda time: f"{time:%Y-%m-%dT%H:%M:%S.%fZ}",
    "Date Time": lambda time: f"{time:%d.%m.%Y %H:%M:%S}",
    "when": lambda time: f"{time:%m/%d/%Y %I:%M %p}",
    "Datum": lambda time: f"{time:%d/%m/%y %H:%M}",
    "sent": lambda time: f"{time:%a, %d %b %Y %H:%M:%S} +0100",
    "clock": lambda time: f"{time:%H:%M:%S}",
    "ts": lambda time: int(time.timestamp()),
    "timeStampMs": lambda time: int(time.timestamp() * 1000),
    "Time (s)": lambda time: (time - TIMES[0]).total_seconds(),
    "created_at": lambda time: time.timestamp(),
    "DATETIME": lambda time: int(f"{time:%Y%m%d%H%M%S}"),
    "": lambda time: str(time),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_timestamp_is_no_label_or_feature_and_orders_the_rows(tmp_path, name):
    table, path = frame(**{name: list(map(SPELLINGS[name], TIMES))}), tmp_path / "rows.csv"
    for rows in (table, table[::-1]):
        rows.to_csv(path, index=False)
        data = Windows(path, 4)
        assert (data.columns, data.task) == (["a", "b", "c"], "reconstruction")
        np.testing.assert_array_equal(everything(data)[0], cut(VALUES, 4))
    table.drop([20, 21]).to_csv(path, index=False)
    with pytest.warns(UserWarning, match="rows.csv, row 22: a gap in time"):
        x = everything(Windows(path, 4))[0]
    np.testing.assert_array_equal(x, np.concatenate([cut(VALUES[:20], 4), cut(VALUES[22:], 4)]))
    assert (len(Windows(path, 4, gaps="split")), len(Windows(path, 4, gaps="ignore"))) == (52, 55)
    table.iloc[np.r_[:10, 11, 10, 12:60]].to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"row 13: the rows are out of order.*row 12"):
        Windows(path, 4)
    assert Windows(path, 4, time=False).columns == ["a", "b", "c"]


def test_a_date_beside_a_time_and_sensors_with_names_like_a_clocks():
    table = frame(Date=[f"{time:%d/%m/%Y}" for time in TIMES], Time=[f"{time:%H:%M}" for time in TIMES])
    table = table.assign(T=np.arange(60.0), response_time=VALUES[:, 0], hour=[time.hour for time in TIMES])
    assert Windows(table, 4).columns == ["a", "b", "c", "T", "response_time", "hour"]
    assert len(Windows(table.drop(30), 4, gaps="split")) == 53


def test_jitter_and_a_coarse_clock_are_no_gaps():
    jittered = np.arange(60) * 0.02 + np.random.default_rng(0).uniform(-0.006, 0.006, 60)
    for times in (jittered, np.arange(60) // 7, pd.date_range("2020", periods=60, freq="MS", tz="UTC")):
        assert len(Windows(frame(time=times), 4)) == 57


def test_no_window_spans_two_recordings():
    data = Windows(frame(time=np.arange(60) // 2, machine=["p", "q"] * 30), 4, group="machine")
    np.testing.assert_array_equal(everything(data)[0], np.concatenate([cut(VALUES[::2], 4), cut(VALUES[1::2], 4)]))


@pytest.mark.parametrize(
    ("shape", "layout", "is_first"),
    [
        ((8, 3), None, False),
        ((3, 8), None, True),
        ((None, 3), None, False),
        ((3, None), None, True),
        ((1, 8, 3), None, False),
        ((3, 1, 8), None, True),
        ((24,), None, False),
        ((24,), "channels_first", True),
        ((None, None), "channels_first", True),
    ],
)
def test_the_layout_is_the_models(shape, layout, is_first):
    x = everything(Windows(VALUES, 8, layout=layout).bind(takes(*shape), {}))[0]
    expected = cut(VALUES, 8).swapaxes(1, 2) if is_first else cut(VALUES, 8)
    assert x.ndim == len(shape) + 1
    np.testing.assert_array_equal(x.reshape(expected.shape), expected)


@pytest.mark.parametrize("shape", [(8,), (None,), (8, 1), (1, 8), (None, 1), (1, None)])
def test_one_series_needs_no_layout(shape):
    x = everything(Windows(VALUES[:, 0], 8).bind(takes(*shape), {}))[0]
    assert x.shape[1:] == tuple(size or 8 for size in shape)


def test_an_ambiguous_layout_is_refused_and_then_recorded():
    with pytest.raises(ValueError, match=r"cannot tell which axis of \(3, 3\) is time"):
        Windows(VALUES, 3).bind(takes(3, 3), {})
    recorded = Windows(VALUES, 3, layout="channels_first").bind(takes(3, 3), {}).metadata
    np.testing.assert_allclose(everything(Windows(VALUES, 3).bind(takes(3, 3), recorded))[0][0], VALUES[:3].T)


X, AHEAD, NUMBERS = cut(VALUES[:-2], 8), cut(VALUES[8:], 2), np.repeat([1, 2, 0], 20)


@pytest.mark.parametrize(
    ("options", "x", "y"),
    [
        ({"horizon": 2}, X, AHEAD),
        ({"horizon": 2}, X.swapaxes(1, 2), AHEAD.swapaxes(1, 2)),
        ({"horizon": 2}, X, AHEAD.reshape(-1, 6)),
        ({"horizon": 2}, X, AHEAD[:, -1]),
        ({"horizon": 2, "label": "b"}, X, AHEAD[..., 1]),
        ({"horizon": 2, "label": "b"}, X[..., ::2], AHEAD[:, -1:, 1]),
        ({"horizon": 2, "label": ["c", "a"]}, X, AHEAD[..., ::-2]),
        ({"horizon": 2, "label": "kind"}, X, NUMBERS[9:]),
        ({}, cut(VALUES, 8), cut(VALUES, 8)),
        ({}, cut(VALUES, 8).swapaxes(1, 2), cut(VALUES, 8).swapaxes(1, 2).reshape(-1, 24)),
        ({}, cut(VALUES, 8), NUMBERS[7:]),
        ({}, cut(VALUES, 8), cut(NUMBERS, 8).astype(int)),
        ({"label": "c"}, cut(VALUES[:, :2], 8), VALUES[7:, 2:]),
    ],
)
def test_each_task_trains_as_its_arrays_do(options, x, y):
    shapes = (x.shape[1:], (*y.shape[1:], 3), "cross_entropy") if y.dtype.kind == "i" else (x.shape[1:], y.shape[1:])
    model, judge = linear(*shapes), linear(*shapes)
    data = Windows(frame(time=TIMES, kind=KINDS), 8, **options)
    model.fit(data, batch_size=64, verbose=False)
    judge.fit(x, y, batch_size=64, verbose=False)
    np.testing.assert_array_equal(model.get_weights()["w"], judge.get_weights()["w"])
    assert model.evaluate(data, verbose=False) == judge.evaluate(x, y, verbose=False)
    assert ("classes" in model.metadata) == (y.dtype.kind == "i")


@pytest.mark.parametrize("options", [{"horizon": 3}, {"label": KINDS}, {"stride": 2}, {"label": KINDS, "horizon": 1}])
def test_held_out_windows_share_no_row_with_trained_ones(options):
    data = Windows(np.arange(60), 4, **options)
    trained, held_out = Indexed(data + data, 8).split(0.2)
    assert held_out.count == pytest.approx(0.4 * len(data), abs=3)
    trained, held_out = Indexed(data, 8).split(0.2)
    used = [{int(start) + step for start in data.take(side.subset)[0][:, 0, 0] for step in range(4 + data.horizon)}
            for side in (trained, held_out)]  # fmt: skip
    assert used[0].isdisjoint(used[1])
    assert len(used[0] | used[1]) >= 59
    if "label" in options:
        assert set(data.labels[held_out.subset]) == set(data.labels[trained.subset]) == {0, 1, 2}
    else:
        assert max(used[0]) < min(used[1])


def test_scales_come_from_the_trained_rows_and_travel(tmp_path):
    model, table = linear((3, 8), (2,)), frame(time=TIMES)
    model.fit(Windows(table, 8, horizon=2, label="b", standardize=True), validation_split=0.2, verbose=False)
    model.export(tmp_path / "model.onnx")
    shipped = mstrain.Model.load(tmp_path / "model.onnx")
    mean, std = VALUES[:41].mean(0), VALUES[:41].std(0)  # The last 10 of the 51 windows start at row 41.
    np.testing.assert_allclose([shipped.metadata["table"][name] for name in ("mean", "std")], [mean, std])
    scaled = (VALUES - mean) / std
    expected = model(cut(scaled, 8).swapaxes(1, 2))
    latest = Windows(table[["c", "time", "b", "a"]], 8)
    np.testing.assert_allclose(shipped.predict(latest), expected, atol=1e-5)
    np.testing.assert_allclose(latest.in_table_units(expected, shipped), expected * std[1] + mean[1], rtol=1e-6)
    raw = cut(VALUES, 8).swapaxes(1, 2)
    np.testing.assert_allclose(shipped.predict(Rows(raw, standardize=True)), expected, atol=1e-5)
    with pytest.raises(ValueError, match="look unscaled"):
        shipped.predict(raw)
    loss = model.evaluate(Windows(table, 8, horizon=2), verbose=False)["loss"]
    assert loss == pytest.approx(np.square(expected[:-2] - cut(scaled[8:, 1], 2)).mean(), rel=1e-4)


def test_a_fit_resumes_exactly_and_knows_its_windows(tmp_path):
    def fitted(values, **options):
        model = linear((8, 3), (8, 3))
        data = Windows(values, 8, standardize=True)
        model.fit(data, epochs=2, batch_size=11, validation_split=0.2, verbose=False, **options)
        return model.get_weights()

    stop = LambdaCallback(on_train_step_end=lambda run: (run.epoch, run.step) == (1, 1) and run.request_stop())
    fitted(VALUES, checkpoint=tmp_path, callbacks=[stop])
    with pytest.raises(ValueError, match="the examples"):
        fitted(np.r_[VALUES[:-1], VALUES[:1]], checkpoint=tmp_path, callbacks=[LambdaCallback()])
    np.testing.assert_equal(fitted(VALUES, checkpoint=tmp_path, callbacks=[LambdaCallback()]), fitted(VALUES))


def test_no_copy_of_each_window_is_held():
    values = np.zeros((20_000, 4), np.float32)
    tracemalloc.start()
    data = Windows(values, 1000, standardize=True).bind(takes(1000, 4), {}).fitted_to()
    assert (data.labels.shape, len(data.digest())) == ((19_001, 1000, 4), 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * values.nbytes


def test_bad_input_is_named():
    table = frame(time=TIMES)
    faults = {
        "row 6, column 'b': expected a finite number": table.assign(b=table.b.mask(table.index == 5)),
        "row 4: expected a time": table.assign(time=table.time.mask(table.index == 3)),
        "row 10, column 'kind': the label is missing": table.assign(kind=[*KINDS[:9], None, *KINDS[10:]]),
        "row 3, column 'a': expected a number, got 'off'": table.assign(a=[1, 2, "off", *range(57)]),
        "need 8 rows, and it has 5": table[:5],
    }
    for message, rows in faults.items():
        with pytest.raises(ValueError, match=message):
            linear((8, 3), (3,), "cross_entropy").fit(Windows(rows, 8))
    with pytest.raises(ValueError, match="found no labels"):
        linear((8, 3), (3,), "cross_entropy").fit(Windows(table, 8))
    with pytest.raises(ValueError, match="8 rows of the 3 columns 'a', 'b', 'c' do not fill"):
        linear((9, 3), (3,)).fit(Windows(table, 8))
    with pytest.raises(ValueError, match="Give label='label' or label=False"):
        linear((8,), (8,)).fit(Windows(table[["a"]].assign(label=0), 8))


def test_a_lone_series_is_the_feature_whatever_its_name():
    table, model = pd.DataFrame({"ds": TIMES, "y": VALUES[:, 1]}), linear((8,), (2,))
    model.fit(Windows(table, 8, horizon=2, standardize=True), verbose=False)
    mean, std = VALUES[:, 1].mean(), VALUES[:, 1].std()
    expected = model(cut((VALUES[:, 1] - mean) / std, 8)) * std + mean
    np.testing.assert_allclose(Windows.in_table_units(model.predict(Windows(table, 8)), model), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="horizon: the model was trained to forecast, got 0"):
        model.evaluate(Windows(table, 8))


def test_a_column_of_text_beside_a_forecast_is_no_label():
    assert Windows(frame(site=KINDS), 8, horizon=1).task == "forecast"
    assert Windows(VALUES, 8, horizon=1, label=NUMBERS).columns == ["1", "2", "3"]
