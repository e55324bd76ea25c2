"""The files that a runner starts from: `python -m benchmarks.prepare KIND WORKLOAD FOLDER`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks.networks import build, export_onnx, fold_frozen
from benchmarks.workloads import WEIGHT_DECAY, WORKLOADS, batches


class EvalBatchNorm(torch.nn.Module):
    """ONNX Runtime's `generate_artifacts` silently puts every BatchNormalization in training mode, so spell it out."""

    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias
        self.register_buffer("mean", norm.running_mean)
        self.register_buffer("inv_std", (norm.running_var + norm.eps).rsqrt())

    def forward(self, x):
        scale = self.weight * self.inv_std
        return x * scale.view(-1, 1, 1) + (self.bias - self.mean * scale).view(-1, 1, 1)


def _trained(network: torch.nn.Module) -> list[str]:
    return [name for name, weight in network.named_parameters() if weight.requires_grad]


def for_ours(name: str, path: Path) -> None:
    export_onnx(name, build(name).eval(), path)


def for_trainer(name: str, folder: Path) -> None:
    """An exported trainer, linked into a worker, and the batches as that reads them."""
    from benchmarks.runners.ours import load

    for_ours(name, source := folder.with_name("model.onnx"))
    load(name, source).export_trainer(folder, batch_size=WORKLOADS[name].batch)
    arrays = (array.astype("f4" if array.dtype.kind == "f" else "i4") for batch in batches(name) for array in batch)
    (folder / "batches").write_bytes(b"".join(array.tobytes() for array in arrays))
    code = [Path(__file__).parent / "runners/trainer.c", *folder.glob("*.[co]")]
    subprocess.run(["cc", "-O2", "-s", f"-I{folder}", *code, "-lpthread", "-lm", "-o", folder / "worker"], check=True)


def for_ort(name: str, folder: Path) -> None:
    from onnxruntime.training import artifacts, onnxblock

    folder.mkdir()
    network = fold_frozen(build(name))
    for path, module in list(network.named_modules()):
        if isinstance(module, torch.nn.BatchNorm2d) and not module.training:
            network.set_submodule(path, EvalBatchNorm(module))
    export_onnx(name, network, folder / "forward.onnx")
    model, trained = onnx.load(folder / "forward.onnx"), _trained(network)
    for node in model.graph.node:
        if node.op_type == "LayerNormalization":  # the gradient builder needs the optional outputs
            node.output.extend([f"{node.name}_mean", f"{node.name}_inv_std"])
    optimizer = {
        "momentum": onnxblock.optim.SGD(),
        "adam": onnxblock.optim.AdamW(eps=1e-8),
        "adamw": onnxblock.optim.AdamW(eps=1e-8, weight_decay=WEIGHT_DECAY),
    }[WORKLOADS[name].optimizer]
    artifacts.generate_artifacts(
        model,
        requires_grad=trained,
        frozen_params=[tensor.name for tensor in model.graph.initializer if tensor.name not in trained],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=optimizer,
        artifact_directory=folder,
    )
    # A current onnx package stamps an IR version that ONNX Runtime 1.19 refuses to load.
    optimizer_model = onnx.load(folder / "optimizer_model.onnx")
    optimizer_model.ir_version = model.ir_version
    onnx.save(optimizer_model, folder / "optimizer_model.onnx")


def for_litert(name: str, path: Path) -> None:
    import mstrain  # ONNX Runtime's environment has none

    for_ours(name, path.with_suffix(".onnx"))
    mstrain.Model.load(path.with_suffix(".onnx")).export(path)


def for_int8(name: str, path: Path) -> None:
    import mstrain

    for_ours(name, source := path.with_name("model.onnx"))
    mstrain.Model.load(source).export(path, quantize="int8", calibration=batches(name)[0][0])


def for_mnn(name: str, folder: Path) -> None:
    """MNN needs no offline step. This only gives it the same graph and weights as the others."""
    folder.mkdir()
    network = fold_frozen(build(name))
    description = {"trained": _trained(network), "bn_training": network.training}
    export_onnx(name, network.eval(), folder / "forward.onnx")
    graph = onnx.load(folder / "forward.onnx").graph
    nodes = [
        (n.op_type, list(n.input), n.output[0], {a.name: list(a.ints) or a.i for a in n.attribute}) for n in graph.node
    ]
    (folder / "graph.json").write_text(json.dumps(description | {"nodes": nodes}))
    np.savez(
        folder / "weights.npz", **{tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    )


_PREPARERS = {
    "ours": for_ours,
    "int8": for_int8,
    "trainer": for_trainer,
    "ort": for_ort,
    "mnn": for_mnn,
    "litert": for_litert,
}

if __name__ == "__main__":
    kind, name, destination = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        _PREPARERS[kind](name, Path(scratch, destination.name))
        Path(scratch, destination.name).rename(destination)
