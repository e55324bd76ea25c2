import jax

from mstrain import ModelError
from tests.formats.onnx.node_cases import cases, check

# Its float64 input, -1 + 2^-53, is -1 in the float32 that models compute in.
BEYOND_FLOAT32 = {"test_log1p_near_negative_one_float64"}


def test_most_cases_pass_and_the_rest_are_refused():
    passed, refused, wrong = [], [], {}
    for index, (name, case) in enumerate(cases().items()):
        try:
            check(case)
            passed.append(name)
        except ModelError:
            refused.append(name)
        except Exception as error:
            wrong[name] = error
        if index % 200 == 0:
            jax.clear_caches()
    print(f"{len(passed)} passed, {len(refused)} refused, {len(wrong)} wrong")
    assert {name: error for name, error in wrong.items() if name not in BEYOND_FLOAT32} == {}
    assert len(passed) >= 1500
