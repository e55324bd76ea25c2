"""ONNX and Core ML exports of random networks are right at sizes far from their examples', or refused."""

import os

import mstrain
from tests.extended.ms.random_networks import misses, network_and_answers
from tests.formats.coreml import evaluator
from tests.formats.onnx.files import run_onnxruntime

SEEDS = range(int(os.environ.get("MSTRAIN_SEEDS", "24")))


def in_onnx_runtime(model, path, x):
    return run_onnxruntime(path, x, optimize=False)


def in_core_ml(model, path, x):
    """Its outputs go by name, so one that the model lists twice is there once."""
    names = [spec.name for spec in model.outputs]
    found = dict(zip(dict.fromkeys(names), evaluator.run_file(path, x), strict=True))
    return [found[name] for name in names]


def test_exports_are_right_and_few_are_refused(tmp_path):
    runtimes = {".onnx": in_onnx_runtime, ".mlmodel": in_core_ml}
    wrong, refused = [], {suffix: [] for suffix in runtimes}
    for seed in SEEDS:
        _, source, cases = network_and_answers(seed)
        model = mstrain.Model.load(source)
        for suffix, run in runtimes.items():
            path = tmp_path / f"model{suffix}"
            try:
                model.export(path)
            except mstrain.ModelError as error:
                refused[suffix].append((seed, str(error)))
                continue
            for x, *answer in cases:
                wrong += [(seed, suffix, x.shape, miss) for miss in misses(run(model, path, x), *answer)]
    print(f"Of {len(SEEDS)} networks, Core ML refused {len(refused['.mlmodel'])}.")
    assert not wrong
    assert not refused[".onnx"]
    assert len(refused[".mlmodel"]) <= len(SEEDS) / 4, refused
