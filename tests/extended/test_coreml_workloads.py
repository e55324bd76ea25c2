"""Whole Core ML exports of the benchmarks' networks and of a published encoder."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import mstrain
from benchmarks import networks
from benchmarks.workloads import TUNED, batches
from tests.formats.coreml import evaluator


def assert_exports_whole(model, path, *input_sets):
    model.export(path)
    for inputs in input_sets:
        expected = model(*inputs)
        np.testing.assert_allclose(evaluator.run_file(path, *inputs)[0], expected, 0, 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", TUNED)
def test_a_workload(name, tmp_path):
    networks.export_onnx(name, networks.build(name).eval(), tmp_path / "m.onnx")
    x = batches(name, 1)[0][0]
    assert_exports_whole(mstrain.Model.load(tmp_path / "m.onnx"), tmp_path / "m.mlmodel", [x[:3]])


def test_minilm_at_any_length(tmp_path):
    model = mstrain.Model.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 9))
    inputs = [ids, (np.arange(9) < [[9], [4]]).astype(np.int64), np.zeros_like(ids)]
    assert_exports_whole(model, tmp_path / "m.mlmodel", inputs, [x[:1, :5] for x in inputs])
