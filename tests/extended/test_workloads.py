"""From their ONNX files, the benchmarks' networks match PyTorch in loss, gradients and five steps.

To match is to be within 1e-4 of float64 PyTorch, or at most three times as far from it as float32 PyTorch is.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from benchmarks import networks  # noqa: E402
from benchmarks.runners.ours import load  # noqa: E402
from benchmarks.workloads import FAMILIES, TUNED, WORKLOADS, batches  # noqa: E402

STEPS = 5
# A batch's gradient may miss by this much, if it matches once some ReLU inputs this near to zero take the other sign.
LARGEST_MISS, NEAR_ZERO = 6e-3, 3e-5


class Results(NamedTuple):
    gradients: list
    losses: list
    changes: dict


def steps(name):
    return itertools.islice(itertools.cycle(batches(name)), STEPS)


def flat(arrays, names):
    return np.concatenate([np.asarray(arrays[name], np.float64).reshape(-1) for name in names])


def by_pytorch(name, dtype, layout=torch.contiguous_format):
    """Each batch's gradients at the start, the losses of some steps, and what those added to weights and statistics."""

    def fresh():
        return networks.build(name).to(dtype).to(memory_format=layout)

    def backward(network, x, y):
        inputs = torch.from_numpy(x)
        inputs = inputs.to(dtype, memory_format=layout) if inputs.is_floating_point() else inputs
        network.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(inputs), torch.from_numpy(y))
        loss.backward()
        return loss.item(), {key: p.grad.numpy() for key, p in network.named_parameters() if p.requires_grad}

    network = fresh()
    gradients = [backward(network, x, y)[1] for x, y in batches(name)]
    network, losses = fresh(), []
    before = {key: value.clone() for key, value in network.state_dict().items() if value.is_floating_point()}
    optimizer = networks.optimizer_for(name, network)
    for x, y in steps(name):
        losses.append(backward(network, x, y)[0])
        optimizer.step()
    after = network.state_dict()
    return Results(gradients, losses, {key: (after[key] - value).numpy() for key, value in before.items()})


class TippedRelus(torch.overrides.TorchFunctionMode):
    """Notes the input of each ReLU that has a gradient, and tips those at `places`, which are (call, index) pairs."""

    def __init__(self, places):
        super().__init__()
        self.places, self.inputs = places, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") not in ("relu", "relu_") or not args[0].requires_grad:
            return function(*args, **(kwargs or {}))
        x = args[0]
        passes = (x > 0).flatten()
        for call, index in self.places:
            if call == len(self.inputs):
                passes[index] = ~passes[index]
        self.inputs.append(x.detach().flatten().clone())
        return x * passes.view(x.shape)


def distance_with_tipped_relus(name, batch, ours, allowed):
    """From float64 PyTorch's gradient, once each ReLU input near zero has the sign that brings it closer."""
    network, (x, y) = networks.build(name).double(), batches(name)[batch]
    weights = [p for p in network.parameters() if p.requires_grad]
    ours = flat(ours, [key for key, p in network.named_parameters() if p.requires_grad])

    def distance(places):
        with TippedRelus(places) as relus:
            loss = torch.nn.functional.cross_entropy(network(torch.from_numpy(x).double()), torch.from_numpy(y))
        wanted = np.concatenate([gradient.numpy().ravel() for gradient in torch.autograd.grad(loss, weights)])
        return np.linalg.norm(ours - wanted) / np.linalg.norm(wanted), relus.inputs

    least, inputs = distance([])
    near = [(call, int(index)) for call, z in enumerate(inputs) for index in (z.abs() < NEAR_ZERO).nonzero()]
    tipped = []
    for place in sorted(near, key=lambda place: inputs[place[0]][place[1]].abs()):
        if least <= allowed:
            break
        if (found := distance([*tipped, place])[0]) < least:
            least = found
            tipped.append(place)
    return least


@pytest.fixture(scope="module", params=[*TUNED, *FAMILIES])
def workload(request, tmp_path_factory):
    name, path = request.param, tmp_path_factory.mktemp("workload") / "model.onnx"
    networks.export_onnx(name, networks.build(name).eval(), path)
    layouts = [torch.contiguous_format, torch.channels_last][: 1 + (len(WORKLOADS[name].shape) == 3)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, OpenMP's spinning makes float64 many times slower
    results = by_pytorch(name, torch.float64), [by_pytorch(name, torch.float32, layout) for layout in layouts]
    torch.set_num_threads(threads)
    return name, path, *results


@pytest.mark.parametrize("mode", ["auto", "xla"])
def test_matches_pytorch(workload, mode, monkeypatch):
    name, path, exact, singles = workload
    if mode == "xla" and name not in TUNED:
        pytest.skip("the other networks are there for the kernels")
    monkeypatch.setenv("MSTRAIN_KERNELS", mode)
    model = load(name, path)
    before, gradients = model.get_weights(), [model.gradients(x, y) for x, y in batches(name)]
    losses = [model.train_step(x, y) for x, y in steps(name)]
    ours = Results(gradients, losses, {key: value - before[key] for key, value in model.get_weights().items()})

    def compare(part):
        """Our distance from float64 PyTorch, and the distance that is allowed."""
        wanted = part(exact)
        distances = [np.linalg.norm(part(results) - wanted) / np.linalg.norm(wanted) for results in (ours, *singles)]
        return distances[0], max(1e-4, 3 * max(distances[1:]))

    weights = list(exact.gradients[0])
    moved = [key for key in ours.changes if key not in weights and exact.changes[key].any()]
    found = {f"batch {n}": compare(lambda of, n=n: flat(of.gradients[n], weights)) for n in range(len(gradients))}
    run = {"losses": compare(lambda of: np.array(of.losses)), "weights": compare(lambda of: flat(of.changes, weights))}
    run |= {"statistics": compare(lambda of: flat(of.changes, moved))} if moved else {}
    print(name, mode, {label: "{:.1e} of {:.1e}".format(*pair) for label, pair in (found | run).items()})

    assert gradients[0].keys() == set(weights)
    assert not any(change.any() for key, change in ours.changes.items() if key not in (*weights, *moved))
    assert losses[0] == pytest.approx(exact.losses[0], rel=1e-5)
    assert all(distance <= allowed for distance, allowed in run.values()), run
    for batch, (distance, allowed) in enumerate(found.values()):
        if not distance <= allowed:
            assert distance <= LARGEST_MISS, found
            assert distance_with_tipped_relus(name, batch, gradients[batch], allowed) <= allowed, found
