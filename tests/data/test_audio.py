import copy
import pickle
import tracemalloc
import wave

import jax.numpy as jnp
import numpy as np
import onnx
import onnx.parser
import pytest
import soundfile
from scipy.signal import resample_poly

import mstrain
from mstrain.data import AudioFiles, AudioFolder, sound_decoding
from tests.data.loading import everything, takes


def tone(rate, seconds=0.5, pitch=440):
    time = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * pitch * time) * np.sin(np.pi * time / seconds)


def write_wave(path, samples, rate=16000, width=2):
    """With the standard library, so that libsndfile is judged by another writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = np.asarray(samples).reshape(len(samples), -1)
    levels = np.round(samples * (2 ** (8 * width - 1) - 1)).astype("<i4") + (128 if width == 1 else 0)
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes(levels.reshape(-1, 1).view(np.uint8)[:, :width].tobytes())
    return path


def read(path, *shape, **options):
    return everything(AudioFiles(path, **options).bind(takes(*shape), {}))[0]


def spotter(length=800):
    def forward(weights, x):
        return jnp.stack([(x * x).mean(1), jnp.square(jnp.diff(x)).mean(1)], 1) @ weights["w"] * 20

    model = mstrain.Model.from_jax(forward, {"w": np.zeros((2, 2), np.float32)}, np.zeros((1, length), np.float32))
    model.compile("adam", "cross_entropy", learning_rate=0.1, metrics=["accuracy"])
    return model


@pytest.fixture
def words(tmp_path):
    for number in range(12):
        name, pitch = [("high", 3000), ("low", 200)][number % 2]
        rate = [8000, 22050, 44100][number % 3]
        write_wave(tmp_path / "words" / name / f"{number}.WAV", tone(rate, 0.08 + number / 200, pitch), rate)
    return tmp_path / "words"


@pytest.mark.parametrize(("rate", "width", "channels"), [(8000, 1, 1), (16000, 2, 1), (44100, 3, 2), (48000, 4, 6)])
def test_any_rate_depth_and_channel_count_gives_scipys_mono(tmp_path, rate, width, channels):
    samples = tone(rate)[:, None] * np.linspace(1, 0.2, channels)
    x = read(write_wave(tmp_path / "a.wav", samples, rate, width), 8000)
    assert x.dtype == np.float32
    np.testing.assert_allclose(x[0], resample_poly(samples.mean(1), 16000, rate), atol=2 / 128 if width == 1 else 1e-3)


@pytest.mark.parametrize(("name", "error"), [("a.FLAC", 1e-3), ("a.Ogg", 0.03), ("a.mp3", 0.03), ("a.aiff", 1e-3)])
def test_compressed_files_are_the_same_in_any_size_of_block(tmp_path, monkeypatch, name, error):
    soundfile.write(tmp_path / name, np.c_[tone(44100), tone(44100)], 44100)
    monkeypatch.setattr(sound_decoding, "_BLOCK_SAMPLES", 5000)
    np.testing.assert_allclose(read(tmp_path, None)[0], tone(16000), atol=error)


@pytest.mark.parametrize("length", [None, 800])
def test_an_mp3_that_ends_before_its_stated_length_is_refused(tmp_path, length):
    soundfile.write(tmp_path / "a.mp3", tone(44100, 3), 44100)
    content = (tmp_path / "a.mp3").read_bytes()
    (tmp_path / "a.mp3").write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match=r"a.mp3: it ends after \d+ of the 132300 samples"):
        read(tmp_path / "a.mp3", length)


def test_an_mp3_without_a_stated_length_is_read_to_its_end(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 8000)
    soundfile.write(tmp_path / "a.mp3", np.r_[noise, np.zeros(64000), tone(16000)], 16000)
    content = (tmp_path / "a.mp3").read_bytes()
    frames = content[content.index(content[:2], content.index(b"Xing")) :]
    (tmp_path / "a.mp3").write_bytes(b"ID3\3\0\0\0\0\1\0" + bytes(128) + frames)
    x = read(tmp_path, None)[0]
    assert np.square(x[60000:]).sum() == pytest.approx(np.square(tone(16000)).sum(), rel=0.05)


@pytest.mark.parametrize("shape", [(9000,), (1, 9000), (9000, 1), (1, 1, 9000)])
def test_a_short_clip_is_followed_by_silence_in_the_models_shape(tmp_path, shape):
    x = read(write_wave(tmp_path / "a.wav", tone(16000)), *shape)
    assert x.shape == (1, *shape)
    np.testing.assert_allclose(x.ravel(), np.r_[tone(16000), np.zeros(1000)], atol=1e-4)


@pytest.mark.parametrize("start", [0, 20_000, 259_000, 3_992_000])
def test_a_long_recording_gives_its_word_in_bounded_memory(tmp_path, start):
    samples = np.zeros(4_000_000, np.float32)
    samples[start : start + 8000] = tone(16000)
    write_wave(tmp_path / "a.wav", samples)
    tracemalloc.start()
    x = read(tmp_path / "a.wav", 16000)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.square(x).sum() == pytest.approx(np.square(tone(16000)).sum(), rel=1e-3)
    assert peak < samples.nbytes


def test_a_steady_sound_gives_its_start(tmp_path):
    samples = 0.5 * np.sin(np.arange(9000) / 3)
    np.testing.assert_allclose(read(write_wave(tmp_path / "a.wav", samples), 4000)[0], samples[:4000], atol=1e-4)


def test_a_dynamic_input_gets_each_clip_at_its_own_length(words):
    data = AudioFolder(words).bind(takes(1, None), {})
    assert [clip.shape for clip in everything(data)[0]] == [(1, length) for length in data.lengths]
    assert sorted(data.lengths) == pytest.approx(1280 + 80 * np.arange(12), abs=1)
    fixed = AudioFolder(words, length=500).bind(takes(None), {})
    assert fixed.lengths is None
    assert everything(AudioFolder(words).bind(takes(None), fixed.metadata))[0].shape == (12, 500)


def test_the_rate_and_classes_travel_with_the_model(words, tmp_path):
    model = spotter()
    model.fit(AudioFolder(words, sample_rate=8000), epochs=15, verbose=False)
    assert model.evaluate(AudioFolder(words), verbose=False)["accuracy"] == 1
    model.export(tmp_path / "model.onnx")
    shipped = mstrain.Model.load(tmp_path / "model.onnx")
    assert shipped.metadata == {"classes": ["high", "low"], "audio": {"sample_rate": 8000, "length": 800}}
    path = write_wave(tmp_path / "new.wav", tone(32000, 0.1, 3000), 32000)
    expected = model.predict(tone(8000, 0.1, 3000)[None])
    np.testing.assert_allclose(shipped.predict(AudioFiles(path)), expected, rtol=1e-2)
    with pytest.raises(ValueError, match="sample_rate: the model was trained with 8000, got 16000"):
        shipped.predict(AudioFiles(path, sample_rate=16000))


def test_a_file_is_decoded_once_until_it_changes(words, monkeypatch):
    decoded, decode = [], sound_decoding.read
    monkeypatch.setattr(sound_decoding, "read", lambda path, *rest: decoded.append(path) or decode(path, *rest))
    data, model = AudioFolder(words), spotter()
    model.fit(data, verbose=False)
    decoded.clear()
    changed = write_wave(words / "low" / "1.WAV", tone(16000))
    model.fit(data, epochs=3, verbose=False)
    assert decoded == [str(changed)]
    for twin in (pickle.loads(pickle.dumps(data)), copy.deepcopy(data)):
        np.testing.assert_array_equal(model.predict(twin), model.predict(data))


def test_damaged_files_are_listed_together_before_any_step(words):
    (words / "low" / "text.mp3").write_text("no sound")
    (words / "low" / "cut.wav").write_bytes((words / "low" / "1.WAV").read_bytes()[:300])
    soundfile.write(words / "low" / "empty.wav", np.zeros(0), 16000)
    soundfile.write(words / "low" / "nan.wav", np.r_[0, np.nan], 16000, "FLOAT")
    soundfile.write(words / "low" / "levels.wav", np.r_[0, 20000.0], 16000, "FLOAT")
    model = spotter()
    with pytest.raises(ValueError, match=r"(?s)5 of the 17.*cut.wav: it ends.*empty.wav.*levels.*nan.wav.*text.mp3"):
        model.fit(AudioFolder(words), verbose=False)
    assert not model.get_weights()["w"].any()


def test_a_wave_file_from_a_pipe_has_no_true_size_in_its_header(tmp_path):
    path = write_wave(tmp_path / "a.wav", tone(16000))
    content = path.read_bytes()
    path.write_bytes(content[:40] + (0x7FFFF000).to_bytes(4, "little") + content[44:])
    np.testing.assert_allclose(read(path, None)[0], tone(16000), atol=1e-4)


def test_what_cannot_be_read_or_fed_is_named(words):
    with pytest.raises(ValueError, match="Spectrograms must be part of the model"):
        read(words, 49, 40)
    with pytest.raises(ValueError, match="length: the model takes 800 samples, got 400"):
        read(words, 800, length=400)
    (words / "low" / "memo.m4a").touch()
    with pytest.warns(UserWarning, match="memo.m4a"):
        assert len(AudioFolder(words)) == 12


def test_clips_and_transcripts_train_as_their_lists_do(words):
    def recogniser():
        proto = onnx.parser.parse_model(
            """<ir_version: 9, opset_import: ["": 18]> g (float[n, 1, t] x) => (float[n, f, 4] y) {
                c = Conv <strides = [80]> (x, w)
                y = Transpose <perm = [0, 2, 1]> (c)
            }"""
        )
        filters = np.random.default_rng(0).normal(0, 0.1, (4, 1, 80)).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(filters, "w"))
        onnx.save(proto, words / "model.onnx")
        model = mstrain.Model.load(words / "model.onnx")
        model.compile("sgd", mstrain.Loss("ctc", class_axis=2))
        return model

    transcripts = [[1, 2, 3][: 1 + number % 3] for number in range(12)]
    data, model, judge = AudioFiles(words, transcripts), recogniser(), recogniser()
    clips = everything(data.bind(model.inputs, {}))[0]
    history = judge.fit(clips, transcripts, verbose=False)
    assert model.fit(data, verbose=False)["loss"] == pytest.approx(history["loss"])
    for ours, theirs in zip(model.predict(data), judge.predict(clips), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
