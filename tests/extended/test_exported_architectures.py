"""Rebatching, the layout pass and Core ML export on networks as PyTorch exports them."""

import warnings

import numpy as np
import pytest
import torch

import mstrain
from mstrain.passes.layout import to_layout
from mstrain.passes.rebatch import rebatch
from mstrain.passes.specialize import specialize
from tests.extended.architectures import ARCHITECTURES, build, example, export, export_module
from tests.formats.coreml import evaluator
from tests.helpers import run_graph


def assert_like_pytorch(actual, name, inputs):
    with torch.no_grad():
        expected = build(name)(*map(torch.from_numpy, inputs)).numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(("batch", "dynamo"), [(1, False), (2, False), (1, True)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_fixed_batch_is_freed(name, batch, dynamo, tmp_path):
    path = export_module(build(name), example(name, batch), tmp_path / "m.onnx", dynamo, fold=True, dynamic=False)
    graph, axes = rebatch(mstrain.Model.load(path).to_file().graph)
    assert axes == (0,)
    inputs = example(name, 3)
    assert_like_pytorch(run_graph(graph, *inputs)[0], name, inputs)


@pytest.mark.parametrize("name", ["resnet", "mobilenet_v2", "mobilenet_v3", "efficientnet", "densenet"])
def test_only_the_input_is_transposed(name, tmp_path):
    graph = mstrain.Model.load(export(name, tmp_path / "m.onnx")).to_file().graph
    moved = to_layout(specialize(graph, [(3, 3, 32, 32)]))
    images = moved.descendants(moved.input_names)
    assert [node.inputs for node in moved.nodes if node.op == "Transpose" and node.inputs[0] in images] == [("x",)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_core_ml_gives_pytorchs_predictions(name, dynamic, tmp_path):
    model, inputs = mstrain.Model.load(export(name, tmp_path / "m.onnx", dynamic=dynamic)), example(name, 3)
    model.export(tmp_path / "m.mlmodel")
    assert_like_pytorch(evaluator.run_file(tmp_path / "m.mlmodel", *inputs)[0], name, inputs)


@pytest.mark.parametrize("name", ["bert", "gpt2", "lstm"])
def test_a_dynamic_length_with_a_batch_of_one(name, tmp_path):
    inputs, path = example(name, 3), tmp_path / "m.onnx"
    names = ["x", "attention_mask"][: len(inputs)]
    with warnings.catch_warnings(action="ignore"):
        first = tuple(torch.from_numpy(x[:1]) for x in inputs)
        torch.onnx.export(
            build(name), first, path, input_names=names, dynamic_axes={x: {1: "tokens"} for x in names}, dynamo=False
        )
    model, shorter = mstrain.Model.load(path), tuple(x[:, :-2] for x in inputs)
    assert_like_pytorch(run_graph(rebatch(model.to_file().graph).graph, *shorter)[0], name, shorter)
    plan = mstrain.coreml.partition(model, runtime=evaluator.load)
    assert all("(LSTM)" in reason for part in plan.parts for reason in part.reasons)
    assert_like_pytorch(plan.run(*shorter), name, shorter)
