"""Whole networks from PyTorch: out to the official runtime, in from its converter, and out with their training step."""

import numpy as np
import onnx
import pytest

pytest.importorskip("torch")

import mstrain
from benchmarks import networks
from benchmarks.runners.ours import load
from benchmarks.workloads import batches
from tests.extended import architectures
from tests.extended.ms.test_wheel import assert_agrees
from tests.formats.ms.models import assert_same_outputs
from tests.formats.ms.training import assert_goes_on_training

NAMES = list(architectures.ARCHITECTURES)


@pytest.fixture
def workload(tmp_path):
    def build(name):
        networks.export_onnx(name, networks.build(name).eval(), tmp_path / "model.onnx")
        return load(name, tmp_path / "model.onnx")

    return build


@pytest.mark.parametrize("name", ["mlp", "lenet", "resnet20", "mobilenetv2", "dscnn", "resnet18_tail", "minilm"])
def test_workloads(wheel, workload, name, path):
    model, ((x, y),) = workload(name), batches(name, 1)
    model.train_step(x, y)
    assert_agrees(wheel, model, path, [(x[:1],), (x[:3],)])


@pytest.mark.parametrize("name", ["mlp", "lenet", "resnet20", "mobilenetv2", "minilm"])
def test_workloads_go_on_training(workload, name, path):
    assert_goes_on_training(workload(name), list(batches(name, 6)), path)


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_architectures(wheel, name, dynamic, path):
    model = mstrain.Model.load(architectures.export(name, path.with_suffix(".onnx"), dynamic=dynamic, fold=not dynamic))
    assert_agrees(wheel, model, path, [architectures.example(name, batch) for batch in (1, 3)])


@pytest.mark.parametrize("name", NAMES)
def test_architectures_go_on_training(name, path):
    model = mstrain.Model.load(architectures.export(name, path.with_suffix(".onnx")))
    arrays = architectures.example(name, 4)
    model.compile("momentum", "mse", learning_rate=1e-3)
    assert_goes_on_training(model, [(arrays, np.ones_like(model(*arrays)))] * 3, path)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("gru", "audio")])
def test_what_lites_converter_writes(wheel, name, tmp_path):
    source = architectures.export(
        name, tmp_path / "source.onnx", dynamic=False, fold=True, opset=14 if name in ("vit", "gpt2") else 13
    )
    # The converter has no GRU or 1-D pool, and refuses a pool that has the attribute `dilations` at all.
    proto = onnx.load(source)
    for node in proto.graph.node:
        for attribute in [a for a in node.attribute if a.name == "dilations" and "Pool" in node.op_type]:
            node.attribute.remove(attribute)
    onnx.save(proto, source)
    converted, arrays = wheel.convert(source), architectures.example(name, 1)
    model = mstrain.Model.load(converted)
    inputs = [x if x.shape == spec.shape else np.moveaxis(x, 1, -1) for x, spec in zip(arrays, model.inputs)]
    assert_same_outputs(model(*inputs), mstrain.Model.load(source)(*arrays))
