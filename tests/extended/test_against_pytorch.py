"""Training rules that follow PyTorch's."""

import warnings

import numpy as np
import pytest

from mstrain import LoRA, Model
from tests.models import assert_same, compiled, examples, linear

torch = pytest.importorskip("torch")

from benchmarks import networks  # noqa: E402
from benchmarks.workloads import batches  # noqa: E402

functional = torch.nn.functional


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", torch.optim.SGD),
        ("momentum", lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9)),
        ("adam", torch.optim.Adam),
        ("adamw", torch.optim.AdamW),
    ],
)
def test_named_optimizers_with_class_weights(name, make):
    model, (x, y), class_weight = compiled(linear(), name, learning_rate=0.1), examples(), [1, 3, 0.5]
    # Inputs this small bring the gradients near Adam's epsilon, where the two ways to place it differ.
    x *= 1e-7
    weights = {
        key: torch.tensor(value, dtype=torch.float64, requires_grad=True) for key, value in model.get_weights().items()
    }
    optimizer = make(weights.values(), 0.1)
    for _ in range(10):
        optimizer.zero_grad()
        logits = functional.linear(torch.tensor(x).double(), *weights.values())
        functional.cross_entropy(logits, torch.tensor(y), torch.tensor(class_weight).double()).backward()
        optimizer.step()
    model.fit(x, y, epochs=10, class_weight=class_weight, verbose=False)
    assert_same(model, {key: value.detach().numpy() for key, value in weights.items()}, 1e-4)


class Adapted(torch.nn.Module):
    def __init__(self, layer, down, up, scale):
        super().__init__()
        self.layer, self.scale = layer, scale
        self.down, self.up = (torch.nn.Parameter(torch.tensor(part).double()) for part in (down, up))

    def forward(self, x):
        return self.layer(x) + self.scale * (x @ self.down.T @ self.up.T)


def test_lora_on_minilms_queries_and_values(tmp_path):
    network, data = networks.build("minilm"), batches("minilm")
    with warnings.catch_warnings(action="ignore"):
        networks.export_onnx("minilm", network.eval(), tmp_path / "minilm.onnx")
    model = Model.load(tmp_path / "minilm.onnx")
    model.compile("momentum", "cross_entropy", learning_rate=0.05, lora=LoRA(8, 16, ["*query*", "*value*"]))
    start, adapters = model.get_weights(), {}
    network.double().requires_grad_(False)
    for name in (name.removesuffix(".weight.lora_a") for name in model.trainable_names if name.endswith("_a")):
        keys = f"{name}.weight.lora_a", f"{name}.weight.lora_b"
        network.set_submodule(name, layer := Adapted(network.get_submodule(name), *map(start.get, keys), 2))
        adapters |= dict(zip(keys, (layer.down, layer.up)))
    assert len(adapters) == 24

    optimizer = torch.optim.SGD(adapters.values(), 0.05, momentum=0.9)
    for x, y in [*data, data[0]]:
        optimizer.zero_grad()
        (loss := functional.cross_entropy(network(torch.tensor(x)), torch.tensor(y))).backward()
        expected = np.concatenate([part.grad.numpy().ravel() for part in adapters.values()])
        found = np.concatenate([part.ravel() for part in map(model.gradients(x, y).get, adapters)])
        assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)
        optimizer.step()
        assert model.train_step(x, y) == pytest.approx(loss.item(), rel=1e-5)
    end = model.get_weights()
    for name, theirs in adapters.items():
        assert np.linalg.norm(end[name] - theirs.detach().numpy()) < 1e-4 * theirs.norm().item(), name

    model.export(tmp_path / "merged.onnx")
    np.testing.assert_allclose(
        Model.load(tmp_path / "merged.onnx").predict(data[1][0]), model.predict(data[1][0]), atol=1e-5
    )
