"""Running out of memory."""

import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.models import compiled, examples, linear

SCRIPT = """
import resource
import numpy as np
import pytest
from tests.models import Sketch, assert_same, compiled

s = Sketch(x=(2, "height", "width"))
y = s.conv(s.act(s.conv("x", "wide", 2, 1000, size=1)), "narrow", 1000, 3)
model, x = compiled(s.model(s.add("Reduce", y, kind="mean", axes=(2, 3)))), np.ones((2, 2, 1000, 1000), np.float32)
model.train_step(x[..., :2, :2], [0, 1])
before = model.get_weights()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**32,) * 2)
for call in (lambda: model.predict(x), lambda: model.fit(x, [0, 1], verbose=False)):
    with pytest.raises(MemoryError, match="this batch needs .*B beside the model. Use a smaller batch_size.*unchanged"):
        call()
assert_same(model, before)
assert np.isfinite(model.train_step(x[..., :2, :2], [0, 1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_batch_that_does_not_fit_is_refused_and_the_weights_survive():
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[3], check=True)


@pytest.mark.parametrize(
    ("message", "raised", "expected"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.", MemoryError, "load the model or a checkpoint again"),
        ("INTERNAL: something else", jax.errors.JaxRuntimeError, "something else"),
    ],
)
def test_memory_that_goes_in_the_middle_of_a_step_is_a_memory_error(message, raised, expected, monkeypatch):
    def fail(*arguments):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setenv("MSTRAIN_KERNELS", "xla")
    model = compiled(linear())
    model.train_step(*examples())
    monkeypatch.setattr(jax.stages.Compiled, "__call__", fail)
    with pytest.raises(raised, match=expected):
        model.train_step(*examples())
