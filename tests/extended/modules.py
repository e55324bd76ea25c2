"""Small PyTorch modules as models, and PyTorch as their judge."""

import io
import warnings

import numpy as np
import torch
from torch import nn

import mstrain


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def integers(high, *shape, seed=1):
    return np.random.default_rng(seed).integers(high, size=shape)


class Net(nn.Module):
    """A module from `function(module, *inputs)` and its parts. A tensor that is not a parameter becomes a buffer."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def in_torch(module, *inputs):
    return module(*map(torch.as_tensor, inputs))


def to_onnx(module, *inputs, names=("x",), outputs=None, dynamic=(0,), dynamo=False, fold=False):
    """ONNX bytes, exported as docs/onnx.md advises. `dynamic` lists the free axes of every input."""
    examples, file = tuple(map(torch.as_tensor, inputs)), io.BytesIO()
    options = {"input_names": list(names), "output_names": outputs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            program = torch.onnx.export(module.eval(), examples, dynamo=True, optimize=False, verbose=False, **options)
            return program.model_proto.SerializeToString()
        axes = dynamic if isinstance(dynamic, dict) else {name: {i: f"axis{i}" for i in dynamic} for name in names}
        torch.onnx.export(
            module.eval(), examples, file, dynamo=False, do_constant_folding=fold, dynamic_axes=axes, **options
        )
    return file.getvalue()


def load(module, *inputs, **options):
    return mstrain.Model.load(to_onnx(module, *inputs, **options))


def assert_close(actual, expected, tolerance=2e-5, what=""):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert np.shape(actual) == np.shape(expected), f"{what} shape {np.shape(actual)}, expected {np.shape(expected)}"
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=1e-3, equal_nan=False, err_msg=what)


def assert_same_gradients(gradients, module, loss):
    """The weights that PyTorch trains for `loss` have its gradients, and no others have any."""
    module.zero_grad()
    loss.backward()
    expected = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    assert set(gradients) == set(expected), f"gradients for {sorted(gradients)}, expected {sorted(expected)}"
    for name, gradient in expected.items():
        assert_close(gradients[name], gradient, what=name)
