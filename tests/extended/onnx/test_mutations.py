from tests.formats.onnx.mutations import load_or_refuse, mutated, originals


def test_ten_thousand_mutated_files_load_or_are_refused():
    models = originals()
    assert sum(load_or_refuse(mutated(models, seed), predict=seed % 10 == 0) for seed in range(10_000)) > 500
