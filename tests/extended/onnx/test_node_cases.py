"""Each of ONNX's node cases gives ONNX's values, or is listed as refused."""

from pathlib import Path

import jax
import pytest

from mstrain import ModelError
from tests.formats.onnx.node_cases import cases, check

REFUSED = set(Path(__file__).with_name("refused_node_cases.txt").read_text().splitlines()[1:])
PARTS = 16


@pytest.mark.parametrize("part", range(PARTS))
def test_the_listed_cases_are_refused_and_the_rest_pass(part):
    names, refused, wrong = sorted(cases())[part::PARTS], set(), {}
    for name in names:
        try:
            check(cases()[name])
        except ModelError:
            refused.add(name)
        except Exception as error:
            wrong[name] = error
    jax.clear_caches()
    assert wrong == {}
    assert refused == REFUSED.intersection(names)
