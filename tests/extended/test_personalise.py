"""The command line's main job, on a pretrained model that PyTorch exports."""

import gzip
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from torch.nn import functional

import mstrain
from tests.helpers import LITE

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


class ResNet18(torch.nn.Module):
    def forward(self, x):
        w = {
            name: torch.tensor(v)
            for name, v in load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")).items()
        }

        def layer(x, conv, norm, stride=1):
            x = functional.conv2d(
                x, w[f"{conv}.weight"], stride=stride, padding=int(w[f"{conv}.weight"].shape[-1]) // 2
            )
            return functional.batch_norm(
                x, *(w[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
            )

        x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
            shrinks = f"{name}.downsample.0.weight" in w
            y = layer(layer(x, f"{name}.conv1", f"{name}.bn1", 1 + shrinks).relu(), f"{name}.conv2", f"{name}.bn2")
            x = (y + (layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x)).relu()
        return functional.linear(functional.adaptive_avg_pool2d(x, 1).flatten(1), w["fc.weight"], w["fc.bias"])


def prepare(folder):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(ResNet18().eval(), (torch.zeros(1, 3, 224, 224),), folder / "resnet.onnx", dynamo=False)
    images = np.frombuffer(gzip.decompress((FASHION / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((FASHION / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    for number, name in {1: "trouser", 7: "sneaker", 8: "bag"}.items():
        for index, pixels in enumerate(images.reshape(-1, 28, 28)[labels == number][:40]):
            path = folder / ("photos" if index < 30 else "new") / name / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path, quality=95)


def test_one_line_personalises_a_pretrained_model(tmp_path):
    def run(*arguments):
        done = subprocess.run([sys.executable, "-m", "mstrain.cli", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    prepare(tmp_path)
    report = run("train", tmp_path / "resnet.onnx", tmp_path / "photos", "--new-head", "--out", tmp_path / "mine.ms")
    assert "normalisation: imagenet" in report and "Held-out accuracy" in report
    answers = json.loads(run("predict", tmp_path / "mine.ms", tmp_path / "new", "--json"))
    assert len(answers) == 30
    assert np.mean([answer["class"] == Path(answer["file"]).parent.name for answer in answers]) >= 0.9


def test_a_pytorch_data_loader_works_as_it_is():
    models = [mstrain.Model.load(LITE / "mlp_adam.ms") for _ in range(2)]
    batch, width = models[0].inputs[0].shape
    batch = batch if isinstance(batch, int) else 4
    x, y = torch.rand(3 * batch, width, generator=torch.Generator().manual_seed(0)), torch.arange(3 * batch) % 2
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch)
    want = models[0].fit(x.numpy(), y.numpy(), epochs=2, batch_size=batch, shuffle=False, verbose=False)
    assert models[1].fit(loader, epochs=2, verbose=False) == want
