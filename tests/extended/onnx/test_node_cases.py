import jax

from mstrain import ModelError
from tests.formats.onnx.node_cases import cases, check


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
    assert wrong == {}
    assert len(passed) >= 1500
