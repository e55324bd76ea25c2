"""The package as users install it, used from a folder outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import importlib.util, numpy as np, mstrain
from mstrain.callbacks import EarlyStopping
from mstrain.metrics import Accuracy

assert "site-packages" in mstrain.__file__
assert not any(map(importlib.util.find_spec, ("callbacks", "metrics", "tests", "examples", "benchmarks")))
model = mstrain.Model.load("digits.ms")
model.compile("adam", "cross_entropy", metrics=[Accuracy()])
x, y = np.random.default_rng(0).random((64, 8, 8, 1)), np.arange(64) % 10
loss = model.fit(x, y, epochs=5, callbacks=[EarlyStopping(patience=5)])["loss"]
assert loss[-1] < loss[0]
model.export("trained.onnx")
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin" / "python"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_package_trains(way, python, tmp_path):
    def run(*command):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        # By way of a source distribution, from a clone, so that the checkout gains no build folders.
        run("git", "clone", "--quiet", "--config", "core.symlinks=false", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (source,) = tmp_path.glob("dist/*.whl")
    run(python, "-m", "pip", "uninstall", "--yes", "mstrain")
    run(python, "-m", "pip", "install", source)
    shutil.copy(ROOT / "examples" / "digits.ms", tmp_path)
    run(python, "-c", SCRIPT)
    (package,) = python.parents[1].glob("lib/*/site-packages/mstrain")
    sources = run("git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", "mstrain", "callbacks", "metrics").split()
    expected = {name.removeprefix("mstrain/") for name in sources if name.endswith(".py")}
    assert {path.relative_to(package).as_posix() for path in package.rglob("*.py")} == expected
    assert "conv1.weight" in run(python.with_name("mstrain"), "inspect", "trained.onnx")
