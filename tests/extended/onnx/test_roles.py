"""What trains by default in a plain ONNX file: learnt tensors do, and fixed tables do not. PyTorch is the judge."""

import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mstrain
from tests.extended.modules import Net, assert_same_gradients, in_torch, load, normal, to_onnx


def learnt(*shape):
    return nn.Parameter(torch.randn(*shape))


def assert_trains_its_parameters(module, x, **options):
    expected = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    assert set(load(module, x, dynamic=(), **options).trainable_names) == expected


def test_third_operand_of_an_einsum():
    """The experts of a mixture train, though they are an Einsum's third operand."""

    def forward(m, x):
        return torch.einsum("be,bd,edk->bk", m.gate(x).softmax(-1), x, m.experts)

    assert_trains_its_parameters(Net(forward, gate=nn.Linear(6, 3), experts=learnt(3, 6, 2)), normal(4, 6))


def test_group_norm_as_the_first_layer():
    """A GroupNorm's scale and offset train, also where no weight comes before them."""
    assert_trains_its_parameters(nn.Sequential(nn.GroupNorm(1, 2), nn.Conv1d(2, 1, 3)), normal(4, 2, 3))


def test_group_norm_of_one_channel():
    """A GroupNorm's scale and offset train, also where each is a single number."""
    assert_trains_its_parameters(nn.Sequential(nn.Conv1d(1, 1, 3), nn.GroupNorm(1, 1)), normal(4, 1, 6))


def test_rms_norm_as_the_first_layer():
    """An RMSNorm's scale trains, also where no weight comes before it."""
    assert_trains_its_parameters(nn.Sequential(nn.RMSNorm(6), nn.Linear(6, 2)), normal(4, 6), dynamo=True)


def test_cosine_classifier():
    """A weight trains though it is normalised before it meets the input."""
    module = Net(lambda m, x: F.linear(F.normalize(x), F.normalize(m.weight)), weight=learnt(5, 6))
    assert_trains_its_parameters(module, normal(4, 6))


def test_kernel_that_passes_through_abs():
    """A monotone first layer trains, with its bias."""

    def forward(m, x):
        return m.out(F.elu(x @ m.kernel.abs() + m.bias))

    assert_trains_its_parameters(Net(forward, kernel=learnt(4, 6), bias=learnt(6), out=nn.Linear(6, 1)), normal(8, 4))


@pytest.mark.parametrize("dynamo", [False, True])
def test_learnt_query(dynamo):
    """A query trains though it passes a LayerNorm before it meets the data, as DETR's do."""

    def forward(m, x):
        keys, queries = m.key(x), m.query(m.norm(m.latent)).expand(x.shape[0], -1, -1)
        return (queries @ keys.transpose(1, 2)).softmax(-1) @ keys

    module = Net(forward, latent=learnt(1, 2, 8), norm=nn.LayerNorm(8), query=nn.Linear(8, 8), key=nn.Linear(8, 8))
    assert_trains_its_parameters(module, normal(4, 5, 8), dynamo=dynamo)


def test_zero_state_of_a_gru_cell():
    """The zeros that a recurrent cell starts from do not train."""
    assert_trains_its_parameters(nn.Sequential(nn.GRUCell(6, 4)), normal(4, 6))


def test_log_mel_front_end():
    """A Fourier basis and a mel filter bank stay fixed; a bank that trains turns negative, and its log is NaN."""

    def forward(m, wave):
        real, imaginary = F.conv1d(wave[:, None], m.dft, stride=128).chunk(2, 1)
        power = (real**2 + imaginary**2).transpose(1, 2)
        return m.head((power @ m.mel + 1e-6).log().mean(1))

    basis = torch.fft.rfft(torch.eye(256)).T * torch.hann_window(256)
    triangles = (1 - (torch.arange(129.0)[:, None] - torch.linspace(3, 125, 20)).abs() / 6).clamp(min=0)
    module = Net(forward, dft=torch.cat([basis.real, basis.imag])[:, None], mel=triangles, head=nn.Linear(20, 2))
    assert_trains_its_parameters(module, normal(2, 4000))


def test_rotary_frequencies():
    """The frequencies of a rotary embedding stay fixed."""

    def forward(m, x):
        angles = torch.arange(x.shape[1])[:, None] * m.inv_freq
        first, second = m.query(x).chunk(2, -1)
        cosines, sines = angles.cos(), angles.sin()
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)

    module = Net(forward, query=nn.Linear(4, 16), inv_freq=1e4 ** -(torch.arange(8) / 8))
    assert_trains_its_parameters(module, normal(2, 5, 4))


def test_batch_norm_spelt_out_with_stored_statistics():
    """The statistics of a FrozenBatchNorm2d are not weights; a variance that trains turns negative."""

    def frozen_norm(m, x):
        weight, bias, mean, variance = (
            t.reshape(1, -1, 1, 1) for t in (m.weight, m.bias, m.running_mean, m.running_var)
        )
        scale = weight * (variance + 1e-5).rsqrt()
        return x * scale + (bias - mean * scale)

    statistics = {"running_mean": torch.randn(16) / 100, "running_var": torch.logspace(-4, 0, 16)}
    norm = Net(frozen_norm, weight=torch.rand(16), bias=torch.randn(16), **statistics)
    names = set(load(nn.Sequential(nn.Conv2d(3, 16, 3), norm), normal(2, 3, 8, 8)).trainable_names)
    # The file cannot say that the scale and the offset were frozen.
    assert names == {"0.weight", "0.bias", "1.weight", "1.bias"}


@pytest.mark.parametrize("simplified", [False, True])
def test_box_decoding_of_a_detector(simplified):
    """The filter 0..7 that takes an expectation, the anchor grid and the strides stay fixed."""
    anchors = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0)).T[None] + 0.5
    strides = torch.full((1, 16), 8.0)

    def forward(m, x):
        bins = m.head(x).reshape(-1, 2, 8, 16).transpose(1, 2).softmax(1)
        return (m.expectation(bins)[:, 0] + anchors) * strides

    module = Net(forward, head=nn.Conv2d(3, 16, 1), expectation=nn.Conv2d(8, 1, 1, bias=False).requires_grad_(False))
    module.expectation.weight.copy_(torch.arange(8.0).reshape(1, 8, 1, 1))
    proto = onnx.load_from_string(to_onnx(module, normal(1, 3, 4, 4), dynamic=()))
    if simplified:  # A graph simplifier turns Constant nodes into initialisers.
        for node in [node for node in proto.graph.node if node.op_type == "Constant"]:
            node.attribute[0].t.name = node.output[0]
            proto.graph.initializer.append(node.attribute[0].t)
            proto.graph.node.remove(node)
    assert set(mstrain.Model.load(proto.SerializeToString()).trainable_names) == {"head.weight", "head.bias"}


def filled(value, *shape):
    return nn.Parameter(torch.full(shape, float(value)))


def graph_convolution():
    links = torch.eye(9) + torch.eye(9).roll(1, 0) + torch.eye(9).roll(-1, 0)
    module = Net(lambda m, x: m.out(m.links @ m.fc(x).relu()), fc=nn.Linear(4, 8), out=nn.Linear(8, 2), links=links / 3)
    return module, normal(3, 9, 4)


def masked_layer():
    links = (torch.rand(5, 6) > 0.5).float()
    return Net(lambda m, x: F.linear(x, m.fc.weight * m.links, m.fc.bias), fc=nn.Linear(6, 5), links=links), normal(
        3, 6
    )


def standardised_regression():
    def forward(m, x):
        return m.fc((x - m.a) / m.b) * m.y_std + m.y_mean

    buffers = {"a": torch.randn(4), "b": torch.rand(4), "y_std": torch.rand(2), "y_mean": torch.randn(2)}
    return Net(forward, fc=nn.Linear(4, 2), **buffers), normal(3, 4)


def haar_wavelets():
    signs = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]).reshape(4, 1, 2, 2)
    module = Net(lambda m, x: m.mix(F.conv2d(x, m.bands, stride=2)), mix=nn.Conv2d(4, 4, 1), bands=signs / 2)
    return module, normal(3, 1, 8, 8)


def class_priors():
    return Net(lambda m, x: m.fc(x) + m.prior.log(), fc=nn.Linear(4, 5), prior=torch.rand(5).softmax(0)), normal(3, 4)


def positions_on_the_raw_input():
    return Net(lambda m, x: m.fc(x + m.p), fc=nn.Linear(4, 2), p=learnt(7, 4)), normal(3, 7, 4)


def temperature():
    return Net(lambda m, x: m.fc(x) * m.logit_scale.exp(), fc=nn.Linear(4, 6), logit_scale=filled(2.66)), normal(3, 4)


def swish_with_a_slope():
    return Net(lambda m, x: m.fc(x * torch.sigmoid(m.beta * x)), fc=nn.Linear(4, 2), beta=filled(1)), normal(3, 4)


def generalised_mean():
    def forward(m, x):
        return m.conv(x).clamp(min=1e-6).pow(m.p).mean(2).pow(1 / m.p)

    return Net(forward, conv=nn.Conv1d(3, 4, 3), p=filled(3, 1)), normal(2, 3, 8)


def band_edges():
    def forward(m, x):
        return F.conv1d(x, (torch.sin(m.low.abs() * m.times) * m.taper)[:, None])

    tables = {"times": torch.arange(1.0, 17)[None] / 16000, "taper": torch.hamming_window(16)}
    return Net(forward, low=nn.Parameter(torch.linspace(30, 4000, 12)[:, None]), **tables), normal(3, 1, 40)


@pytest.mark.parametrize(
    "case",
    [
        graph_convolution,
        masked_layer,
        standardised_regression,
        haar_wavelets,
        class_priors,
        positions_on_the_raw_input,
        temperature,
        swish_with_a_slope,
        generalised_mean,
        band_edges,
    ],
)
def test_further_kinds(case):
    assert_trains_its_parameters(*case())


def test_a_new_module_from_the_default_export_has_its_gradients():
    """The optimiser merges the norms' ones and zeros, and drops the convolution's bias."""
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Conv1d(4, 4, 1), nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4)).eval()
    nn.init.zeros_(module[1].bias)
    x, y = normal(3, 4, 4), normal(3, 4, 4, seed=1)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module, (torch.as_tensor(x),), dynamo=True, verbose=False)
    model = mstrain.Model.load(program.model_proto.SerializeToString())
    model.compile("sgd", "mse")
    assert_same_gradients(model.gradients(x, y), module, F.mse_loss(in_torch(module.train(), x), torch.as_tensor(y)))
