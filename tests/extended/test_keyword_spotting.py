"""The command line trains a keyword spotter on words that espeak-ng speaks."""

import json
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mstrain.cli import main

SPOTTER = Path(__file__).parents[2] / "examples" / "keyword_spotter.py"
WORDS = ("yes", "no", "up", "down", "left", "right", "stop", "go")
ACCENTS = ("en-gb", "en-us", "en-gb-scotland", "en-gb-x-rp", "en-029")
TRAINED_VOICES = ("m1", "m2", "m3", "m4", "m5", "f1", "f2", "f3", "klatt", "klatt2", "Andy", "Annie")
UNHEARD_VOICES = ("m6", "m7", "f4", "f5", "klatt3")


def speak(folder, voices, count, rng):
    for word in WORDS:
        (folder / word).mkdir(parents=True)
        for number in range(count):
            voice = f"{rng.choice(ACCENTS)}+{voices[number % len(voices)]}"
            pitch, speed, volume = map(str, rng.integers((20, 120, 40), (80, 220, 140)))
            options = ["-v", voice, "-p", pitch, "-s", speed, "-a", volume]
            subprocess.run(["espeak-ng", *options, "-w", folder / word / f"{number}.wav", word], check=True)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is absent")
def test_a_spotter_knows_the_words_in_voices_that_it_has_not_heard(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    speak(Path("words"), TRAINED_VOICES, 60, rng)
    speak(Path("unheard"), UNHEARD_VOICES, 15, rng)
    runpy.run_path(str(SPOTTER))["build"](len(WORDS)).export("spotter.onnx")

    assert run("train", "spotter.onnx", "words", "--out", "mine.onnx")["val_accuracy"] >= 0.9
    accuracy = run("evaluate", "mine.onnx", "unheard")["accuracy"]
    assert accuracy >= 0.9
    answers = run("predict", "mine.onnx", "unheard")
    assert np.mean([Path(answer["file"]).parent.name == answer["class"] for answer in answers]) == pytest.approx(
        accuracy
    )
