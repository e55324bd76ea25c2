"""Holding a model from `from_torch` against the module that it came from."""

import copy
import dataclasses

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from mstrain import Model
from tests.extended.published_architectures import tensors_of


def call(module, inputs, dtype=torch.float32, *, evaluating=False):
    """The module's outputs, for NumPy inputs in a tuple or by name."""
    module = copy.deepcopy(module).eval() if evaluating else module

    def converted(array):
        tensor = torch.tensor(array)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    if isinstance(inputs, dict):
        return tensors_of(module(**{name: converted(array) for name, array in inputs.items()}))
    return tensors_of(module(*map(converted, inputs)))


def assert_predicts_alike(model, module, inputs):
    found = model(*(inputs.values() if isinstance(inputs, dict) else inputs))
    expected = call(module, inputs, evaluating=True)
    for ours, theirs in zip(found if isinstance(found, tuple) else (found,), expected, strict=True):
        theirs = theirs.detach().numpy()
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max() + 1e-6)


def dropout_rates(model):
    return [round(node.attrs["rate"], 6) for node in model.to_file().graph.nodes if node.op == "Dropout"]


def without_dropout(model):
    """Masks cannot be compared with PyTorch's, so gradients are judged with every rate at 0."""
    file = model.to_file()
    nodes = (node.replace(attrs={"rate": 0.0}) if node.op == "Dropout" else node for node in file.graph.nodes)
    return Model(dataclasses.replace(file, graph=file.graph.replace(nodes=tuple(nodes), variables=frozenset())))


def gradients_in_torch(module, inputs, targets, dtype):
    """For the sum of the outputs' mean squared errors. Only BatchNorm is in training mode, unless the user said no."""
    module = copy.deepcopy(module).to(dtype)
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    moving = [layer for layer in norms if layer.training or not module.training]
    module.eval()
    for layer in moving:
        layer.training = True
    outputs = call(module, inputs, dtype)
    sum((y - torch.tensor(target)).square().mean() for y, target in zip(outputs, targets, strict=True)).backward()
    return {name: x.grad.numpy() for name, x in module.named_parameters() if x.grad is not None}


def gradients_of(model, inputs, targets):
    def loss(predicted, wanted):
        pairs = zip(predicted, wanted) if len(targets) > 1 else [(predicted, wanted)]
        return sum(((y - target) ** 2).reshape(len(y), -1).mean(1) for y, target in pairs)

    model.compile("sgd", loss)
    return model.gradients(inputs, tuple(targets) if len(targets) > 1 else targets[0])


def targets_for(module, inputs):
    generator = np.random.default_rng(0)
    return [generator.normal(size=y.shape).astype(np.float32) for y in call(module, inputs, evaluating=True)]


def assert_trains_alike(model, module, inputs):
    """What trains is what PyTorch gives a gradient, and each is within 1e-4 of float64's, or 3 times float32's error."""
    targets = targets_for(module, inputs)
    exact, rounded = (gradients_in_torch(module, inputs, targets, dtype) for dtype in (torch.float64, torch.float32))
    assert set(model.trainable_names) == exact.keys()
    found = gradients_of(without_dropout(model), inputs, targets)
    # A gradient that is zero in theory, such as that of a bias before BatchNorm, is rounding noise in float32.
    noise = 1e-6 * max(np.abs(gradient).max() for gradient in exact.values())
    misses = {}
    for name, gradient in exact.items():
        allowed = max(1e-4 * np.abs(gradient).max(), 3 * np.abs(rounded[name] - gradient).max(), noise)
        if not (error := np.abs(found[name] - gradient).max()) <= allowed:
            misses[name] = float(error / allowed)
    assert not misses, f"{len(misses)} of {len(exact)} gradients miss by these factors: {misses}"


def momenta(model):
    norms = (node for node in model.to_file().graph.nodes if node.op == "BatchNorm")
    return {
        node.inputs[3]: round(node.attrs["momentum"], 6) for node in norms if node.inputs[3] in model.statistic_names
    }


def assert_exports_train_alike(model, module, inputs, paths):
    """After an export to each of `paths` in turn, the model has the same weights, gradients, dropout and statistics."""
    reloaded = model
    for path in paths:
        reloaded.export(path)
        reloaded = Model.load(path)
    assert set(reloaded.trainable_names) == set(model.trainable_names)
    assert reloaded.get_weights().keys() == model.get_weights().keys()
    assert sorted(dropout_rates(reloaded)) == sorted(dropout_rates(model))

    arrays, targets = tuple(inputs.values() if isinstance(inputs, dict) else inputs), targets_for(module, inputs)
    # A .ms file has its images channels-last, and its weights in Lite's order.
    is_moved = [ours.shape != theirs.shape for ours, theirs in zip(reloaded.inputs, model.inputs)]
    moved = tuple(
        x.transpose(0, 2, 3, 1) if x.ndim == 4 and flag and paths[-1].suffix == ".ms" else x
        for x, flag in zip(arrays, is_moved)
    )
    pair = without_dropout(model), without_dropout(reloaded)
    expected, found = (gradients_of(each, x, targets) for each, x in zip(pair, (arrays, moved)))
    assert momenta(pair[1]) == momenta(pair[0])
    weights, noise = [each.get_weights() for each in pair], 1e-5 * max(np.abs(x).max() for x in expected.values())
    for name, gradient in expected.items():
        # Equal values tell which element went where. Sorting by gradient settles the ties.
        sides = zip(weights, (gradient, found[name]))
        theirs, ours = (x.ravel()[np.lexsort((x.ravel(), values[name].ravel()))] for values, x in sides)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max() + noise, err_msg=name)


def learned(*shape):
    return torch.nn.Parameter(torch.randn(*shape))


def shapes(specs):
    return {spec.name: spec.shape for spec in specs}


def assert_taken_over(module, *inputs):
    """From an example of one row, the model predicts and trains as the module does on all of them."""
    model = Model.from_torch(module, *(x[:1] for x in inputs))
    assert_predicts_alike(model, module, inputs)
    assert_trains_alike(model, module, inputs)
    return model
