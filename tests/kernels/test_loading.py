"""A process in which the kernels cannot be loaded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mstrain import kernels

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")

SCRIPT = """
import os, sys
import numpy as np

def refuse(*arguments, **options):
    raise OSError("not on this device")

{fault}
import mstrain

x = np.zeros((2, 8, 8, 1), np.float32)
try:
    mstrain.Model.load("examples/digits.ms")(x)
except RuntimeError as error:
    print(error)
os.environ["MSTRAIN_KERNELS"] = "xla"
print(mstrain.Model.load("examples/digits.ms")(x).shape)
"""
FAULTS = {
    "importing llvmlite": "sys.modules['llvmlite'] = None",
    "linking code": "import llvmlite.binding; llvmlite.binding.JITLibraryBuilder.link = refuse",
    "registering them with XLA": "import jax; jax.ffi.register_ffi_target = refuse",
}


@pytest.mark.parametrize("action", FAULTS)
def test_the_error_says_why_and_names_a_setting_that_works(action, tmp_path):
    command = [sys.executable, "-c", SCRIPT.format(fault=FAULTS[action])]
    environment = os.environ | {"MSTRAIN_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
    cause, advice, shape = printed.splitlines()
    assert cause.startswith(f"the CPU kernels cannot be loaded: {action}")
    assert ("llvmlite" if action == "importing llvmlite" else "not on this device") in cause.partition("failed")[2]
    assert "MSTRAIN_KERNELS=xla" in advice
    assert shape == "(2, 10)"
