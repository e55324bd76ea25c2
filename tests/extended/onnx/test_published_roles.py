"""What trains in plain ONNX files of published architectures. PyTorch is the judge. Takes about ten minutes."""

import re
import warnings

import numpy as np
import pytest
import torch

from mstrain.formats import dispatch
from mstrain.passes.analysis.roles import Role, find_roles, with_role
from tests.extended.published_architectures import PUBLISHED, Positional, build, example

EXPORTS = {
    "torchscript": {"dynamo": False},
    "torchscript without folding": {"dynamo": False, "do_constant_folding": False},
    "dynamo": {"dynamo": True, "verbose": False},
}
_FROZEN_STAGES = r".*\.body\.(conv1|layer1)\..*"
_FROZEN_NORMS = r".*\.(bn\d|downsample\.1|normalization)\.(weight|bias)|onnx::(Mul|Add)_\d+"
# What PyTorch holds fixed, though the file cannot show it.
UNMARKED = {
    # A frozen layer looks like any other, and so do the scale and offset of a FrozenBatchNorm2d.
    **dict.fromkeys(("retinanet", "fcos", "faster_rcnn"), f"{_FROZEN_STAGES}|{_FROZEN_NORMS}"),
    **dict.fromkeys(("detr", "deformable_detr"), f".*backbone.*convolution.weight|{_FROZEN_NORMS}"),
    # A buffer of zeros that is added to the logits looks like a bias that has not trained yet.
    **dict.fromkeys(("bart", "marian"), r".*final_logits_bias|onnx::Add_\d+"),
    # Four rows of rescaled sinusoids are too few to show their formula.
    "patchtst": r".*position_enc",
}


def exported(module, inputs, path, export):
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.onnx.export(module, tuple(map(torch.as_tensor, inputs.values())), path, **EXPORTS[export])
        except torch.onnx.OnnxExporterError as error:
            pytest.skip(f"PyTorch cannot export it: {error}")
    return dispatch.read(path)


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_tensor_trains_if_it_follows_the_parameters(name, export, tmp_path):
    inputs = example(name, 2)
    module = Positional(build(name), inputs).eval()
    file = exported(module, inputs, tmp_path / "first.onnx", export)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += parameter.requires_grad * 0.01 * torch.randn_like(parameter)
    moved = exported(module, inputs, tmp_path / "second.onnx", export).graph.tensors

    roles = find_roles(file.graph, file.roles, file.origins)
    learnt = {key for key in roles if not np.array_equal(file.graph.tensors[key], moved[key])}
    weights = set(with_role(roles, Role.WEIGHT))
    assert not {key: roles[key] for key in learnt - weights}
    assert not [key for key in weights - learnt if not re.fullmatch(UNMARKED.get(name, ""), key)]
