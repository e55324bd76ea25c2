"""Sounds, and tables as windows."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from mstrain import Model
from tests.cli.test_commands import parsed

RNG = np.random.default_rng(0)


def listener(samples, ending="y = MatMul(level, w)", shape="n,2"):
    graph = f"""g (float[n,1,{samples}] x) => (float[{shape}] y) {{
        bands = Conv <strides = [8]> (x, filters)
        size = Abs(bands)
        level = ReduceMean <axes = [2], keepdims = 0> (size)
        {ending} }}"""
    return parsed(graph, filters=RNG.normal(size=(6, 1, 16)), w=np.zeros((6, 2)))


@pytest.fixture
def tones():
    for name, pitch in (("low", 300), ("high", 2500)):
        Path("tones", name).mkdir(parents=True)
        for number in range(12):
            rate, suffix = [(8000, "wav"), (44100, "flac")][number % 2]
            times = np.arange(int(rate * RNG.uniform(0.09, 0.1))) / rate
            soundfile.write(f"tones/{name}/{number}.{suffix}", 0.5 * np.sin(2 * np.pi * pitch * times), rate)
    Path("tones/low/cover.png").write_text("no sound")
    return "tones"


@pytest.mark.parametrize("samples", [800, "length"])
def test_a_folder_of_sounds_becomes_a_model_that_names_them(run, tones, samples):
    report = run("train", listener(samples), tones, "--sample-rate", 8000, "--learning-rate", 0.1, "--out", "mine.onnx")
    assert "Sound: 8000 Hz" in report and "Held-out accuracy: 100" in report
    assert run("evaluate", "mine.onnx", tones, "--json")["accuracy"] == 1
    answers = run("predict", "mine.onnx", "tones/low/1.flac", "tones/high", "--json")
    assert [(Path(each["file"]).parent.name, each["class"]) for each in answers] == [("low", "low")] + [
        ("high", "high")
    ] * 12
    assert "trained with 8000" in run("predict", "mine.onnx", tones, "--sample-rate", 16000, status=1)
    assert "--stride does not apply" in run("predict", "mine.onnx", tones, "--stride", 2, status=1)


def test_sounds_of_different_lengths_get_their_own_outputs(run):
    model = parsed("g (float[n,length] x) => (float[n,length] y) { y = Neg(x) }")
    loaded = Model.load(model)
    loaded.metadata["regression"] = True
    loaded.export(model)
    for length in (700, 300):
        soundfile.write(f"{length}.wav", np.full(length, 0.5), 16000)
    answers = run("predict", model, "700.wav", "300.wav", "--json")
    assert [answer["output"] for answer in answers] == [[-0.5] * 700, [-0.5] * 300]
    assert "300.wav has another shape" in run("predict", model, "700.wav", "300.wav", "--out", "out.npy", status=1)


def test_a_mask_beside_the_sound_is_filled(run):
    graph = """g (float[n,length] x, float[n,length] attention_mask) => (float[n,2] y) <int64[1] time = {1}> {
        real = Mul(x, attention_mask) total = ReduceSum(real, time) count = ReduceSum(attention_mask, time)
        mean = Div(total, count) y = MatMul(mean, w) }"""
    for length in (700, 300):
        soundfile.write(f"{length}.wav", np.full(length, 0.5), 16000)
    answers = run("predict", parsed(graph, w=[[1, 2]]), "700.wav", "300.wav", "--json")
    np.testing.assert_allclose([answer["output"] for answer in answers], [[0.5, 1]] * 2, rtol=1e-6)


def over_windows(outputs, ending="y = Identity(z)", shape=None, hidden=16):
    graph = f"""g (float[n,8,2] x) => (float[n,{shape or outputs}] y) <int64[3] window = {{0, 8, 2}}> {{
        flat = Flatten(x) h = MatMul(flat, first) z = MatMul(h, w) {ending} }}"""
    return parsed(graph, first=RNG.normal(0, 0.25, (16, hidden)), w=np.zeros((hidden, outputs)))


def log(path, rows, **columns):
    turn = np.arange(rows) / 3
    columns = {"level": 100 + 10 * np.sin(turn), "flow": np.cos(turn)} | columns
    times = np.datetime64("2025-03-01T00:00:00") + np.arange(rows) * np.timedelta64(1, "s")
    lines = [["time", *columns], *zip(times, *columns.values())]
    Path(path).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


TRAINING = ["--length", 8, "--standardize", "--learning-rate", 0.02, "--out", "mine.onnx"]


@pytest.mark.parametrize("head", [[], ["--new-head"]])
def test_windows_are_classified(run, head):
    is_on = np.arange(400) // 100 % 2
    log("log.csv", 400, flow=is_on, state=np.array(["idle", "on"])[is_on])
    assert "Windows: 8 rows, stride 4" in run(
        "train", over_windows(5 if head else 2), "log.csv", *TRAINING, "--stride", 4, *head
    )
    assert run("evaluate", "mine.onnx", "log.csv", "--json")["accuracy"] > 0.95
    log("new.csv", 16, flow=np.ones(16))
    answers = run("predict", "mine.onnx", "new.csv", "--json")
    assert [(each["example"], each["class"]) for each in answers] == [(8, "on"), (12, "on"), (16, "on")]
    assert len(run("predict", "mine.onnx", "new.csv", "--stride", 1, "--json")) == 9
    assert "--length: the model was trained with 8" in run("predict", "mine.onnx", "new.csv", "--length", 4, status=1)


@pytest.mark.parametrize("head", [[], ["--new-head"]])
def test_a_forecast_is_in_the_tables_units_and_goes_beyond_its_end(run, head):
    options = ["--horizon", 3, "--label", "level"]
    run("train", over_windows(5 if head else 3), log("log.csv", 600), *TRAINING, *options, *head)
    assert run("evaluate", "mine.onnx", "log.csv", "--json")["mae"] < 0.05
    for repeated in ([], options):
        last = run("predict", "mine.onnx", log("new.csv", 20), *repeated, "--json")[-1]
        assert last["example"] == 20
        np.testing.assert_allclose(last["output"], 100 + 10 * np.sin(np.arange(20, 23) / 3), atol=0.5)


def test_an_autoencoder_scores_each_window(run):
    run("train", over_windows(16, "y = Reshape(z, window)", "8,2", hidden=3), log("log.csv", 600), *TRAINING)
    flow = np.where(np.arange(40) == 29, 5, np.cos(np.arange(40) / 3))
    lines = [line.split("\t") for line in run("predict", "mine.onnx", log("new.csv", 40, flow=flow)).splitlines()]
    assert [place for place, error in lines if float(error) > 0.3] == [f"new.csv:{row}" for row in range(30, 38)]


def test_window_options_need_windows(run):
    model, table = over_windows(3), log("log.csv", 30)
    assert "Give their --length" in run("evaluate", model, table, "--horizon", 3, status=1)
    assert "--group does not apply" in run("evaluate", model, table, "--group", "flow", status=1)
    assert "give a --horizon" in run("evaluate", model, table, "--length", 8, status=1)
