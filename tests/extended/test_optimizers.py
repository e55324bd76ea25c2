"""Each option of `mstrain.Optimizer`, over five steps beside PyTorch in float64."""

import copy
import fnmatch

import numpy as np
import pytest

from mstrain import Model, Optimizer
from tests.models import examples

torch = pytest.importorskip("torch")
nn, swa = torch.nn, torch.optim.swa_utils

RATE = 0.05
GROUPS = {"4.bias": {"rate_scale": 2}, "*.bias": {"weight_decay": 0}, "0.*": {"rate_scale": 0.1, "weight_decay": 0.3}}
CASES = [
    ("sgd", {"weight_decay": 0.2}),
    ("sgd", {"momentum": 0.7, "nesterov": True, "clip_norm": 0.1}),
    ("momentum", {"weight_decay": 0.1, "groups": GROUPS | {"4.*": {"momentum": 0}, "1.*": {"nesterov": True}}}),
    ("momentum", {"clip_norm": 1e3, "ema": 0.6}),
    ("adam", {"weight_decay": 0.2, "betas": (0.7, 0.9), "epsilon": 1e-2, "clip_norm": 0.1}),
    ("adamw", {"groups": {"4.*": {"betas": (0.5, 0.999), "epsilon": 0.1}}}),
    ("adamw", {"weight_decay": 0.5, "clip_norm": 0.1, "groups": GROUPS, "ema": 0.8}),
]


def in_torch(name, module, options):
    """A param group for each weight, with the options of the first pattern that it matches."""
    groups = []
    for weight, parameter in module.named_parameters():
        matching = (own for pattern, own in options.get("groups", {}).items() if fnmatch.fnmatch(weight, pattern))
        own = {key: value for key, value in options.items() if key not in ("clip_norm", "groups", "ema")}
        own |= next(matching, {})
        own["lr"] = RATE * own.pop("rate_scale", 1)
        groups.append({"eps" if key == "epsilon" else key: value for key, value in own.items()} | {"params": parameter})
    if name.startswith("adam"):
        return (torch.optim.AdamW if name == "adamw" else torch.optim.Adam)(groups)
    return torch.optim.SGD(groups, momentum=0.9 if name == "momentum" else 0)


@pytest.mark.parametrize(("name", "options", "accumulate"), [*((*case, 1) for case in CASES), (*CASES[-1], 2)])
def test_five_steps(name, options, accumulate):
    module = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3))
    model = Model.from_torch(module, examples(2, (2, 5, 5))[0])
    model.compile(Optimizer(name, **options), "cross_entropy", learning_rate=RATE, accumulate=accumulate)
    module = copy.deepcopy(module).double()
    optimizer = in_torch(name, module, options)
    averaged = swa.AveragedModel(module, multi_avg_fn=swa.get_ema_multi_avg_fn(options.get("ema", 0)))
    for step in range(5):
        optimizer.zero_grad()
        for part in range(accumulate):
            x, y = examples(6, (2, 5, 5), seed=2 * step + part)
            loss = nn.functional.cross_entropy(module(torch.tensor(x).double()), torch.tensor(y))
            (loss / accumulate).backward()
            assert model.train_step(x, y) == pytest.approx(loss.item(), rel=1e-4)
        nn.utils.clip_grad_norm_(module.parameters(), options.get("clip_norm", np.inf))
        optimizer.step()
        averaged.update_parameters(module)
    expected = averaged.module.state_dict()
    for weight, found in model.get_weights().items():
        np.testing.assert_allclose(found, expected[weight], rtol=1e-4, atol=1e-6, err_msg=weight)
    np.testing.assert_allclose(model(x), averaged.eval()(torch.tensor(x).double()).detach(), rtol=1e-4, atol=1e-5)
