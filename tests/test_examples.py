import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import mstrain

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(("script", "least"), [("demo", 97), ("custom_callback", 95), ("custom_metric", 85)])
def test_scripts_learn_the_digits(script, least, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    assert float(re.search(r"([\d.]+)%$", capsys.readouterr().out)[1]) >= least


def test_the_shipped_model_is_what_its_script_builds():
    built = runpy.run_path(str(EXAMPLES / "build_digits.py"))["build"]()
    np.testing.assert_equal(mstrain.Model.load(EXAMPLES / "digits.ms").get_weights(), dict(built.graph.tensors))
