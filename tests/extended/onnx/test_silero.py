"""Silero VAD's published files, from `pip install --no-deps silero-vad`. One holds a network for each sample rate."""

import importlib.metadata
import importlib.util

import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from mstrain import Model
from tests.formats.onnx.files import assert_near, normal, run_onnxruntime

if not importlib.util.find_spec("silero_vad"):
    pytest.skip("needs pip install --no-deps silero-vad", allow_module_level=True)

FILES = {file.name: file.locate() for file in importlib.metadata.files("silero-vad") or () if file.suffix == ".onnx"}
FRAMES = {16000: 576, 8000: 288}


def batches(model, count):
    """Inputs at each rate that the file takes."""
    names = [spec.name for spec in model.inputs]
    if "state" not in names:
        return [(normal(count, 576) / 10, normal(1, 1, 128) / 10, normal(1, 1, 128, seed=1) / 10)]
    rates = FRAMES if any("8k" in name or "else_branch" in name for name in model.trainable_names) else [16000]
    return [
        (normal(count, FRAMES[rate]) / 10, normal(2, count, 128) / 10, np.array(rate))[: len(names)] for rate in rates
    ]


def squared_error(outputs, y):
    return jnp.square(outputs[0].reshape(-1) - y)


def assert_agrees(model, path, arrays):
    for found, expected in zip(model(*arrays), run_onnxruntime(path, *arrays), strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("name", FILES)
def test_predicts_trains_and_goes_back(name, tmp_path):
    model, path = Model.load(FILES[name]), tmp_path / name
    assert not [weight for weight in model.trainable_names if "stft" in weight]
    for arrays in batches(model, 3):
        assert_agrees(model, FILES[name], arrays)
    model.compile("adam", squared_error, learning_rate=1e-4)
    for arrays in batches(model, 3):
        losses = [model.train_step(arrays, np.ones(3, np.float32)) for _ in range(3)]
        assert losses[2] < losses[1] < losses[0]
    model.export(path)
    source, written = onnx.load(FILES[name]).graph, onnx.load(path).graph
    assert [*written.input, *written.output] == [*source.input, *source.output]
    for arrays in batches(model, 5):
        assert_agrees(model, path, arrays)


def test_the_state_is_carried_from_frame_to_frame():
    model, x, rate = Model.load(FILES["silero_vad.onnx"]), normal(6, 576) / 10, np.array(16000)
    state, speech = np.zeros((2, 2, 128), np.float32), []
    for frames in np.split(x, 3):
        probabilities, state = run_onnxruntime(FILES["silero_vad.onnx"], frames, state, rate)
        speech.append(probabilities)
    model.compile("sgd", "binary_cross_entropy", learning_rate=0.0, carry={"state": "stateN"})
    history = model.fit((x, rate), np.ones(6), batch_size=2, verbose=False)
    assert history["loss"][0] == pytest.approx(-np.log(speech).mean(), rel=1e-4)


def test_gradients_follow_onnx_runtime_at_both_rates(tmp_path):
    model, y = Model.load(FILES["silero_vad.onnx"]), np.ones(3, np.float32)
    model.compile("sgd", squared_error)
    weights = model.get_weights()
    assert len(batches(model, 3)) == 2
    for arrays in batches(model, 3):
        model.set_weights(weights)
        gradients = model.gradients(arrays, y)
        norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values()))
        losses = []
        for step in (1e-3, -1e-3):
            model.set_weights({name: weights[name] + step * gradient / norm for name, gradient in gradients.items()})
            model.export(tmp_path / "moved.onnx")
            losses.append(np.square(run_onnxruntime(tmp_path / "moved.onnx", *arrays)[0] - 1).mean())
        assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(norm, rel=1e-2)


def test_fit_cuts_the_frames_and_their_states():
    model = Model.load(FILES["silero_vad.onnx"])
    model.compile("adam", squared_error, learning_rate=1e-4)
    for arrays in batches(model, 70):
        for found, expected in zip(model.predict(arrays), model(*arrays), strict=True):
            assert_near(found, expected)
        history = model.fit(arrays, np.ones(70, np.float32), epochs=2, verbose=False)
        assert history["loss"][1] < history["loss"][0]
