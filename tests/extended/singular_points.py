"""Functions at the points where a gradient is easily lost: zeros, ties, bounds, masks and extremes."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.extended.modules import normal

POINTS = np.float32(
    [
        [0, 0, 0, 0, 0, 0],
        [1, 1, 1, 1, 1, 1],
        [0, -1, 1, 2, 2, -3],
        [0.5, -0.5, 3, 6, 0, 0],
        [100, -100, 30, -30, 1e-3, 0.25],
        [0.3, -0.7, 1.2, -2.1, 0.9, 1.7],
    ]
)
MASK = torch.tensor([[True] * 6, [False] * 6, *[[True, False] * 3] * 4])
LOWEST = torch.finfo(torch.float32).min


def attention(x, mask):
    heads = x[None, None]
    return F.scaled_dot_product_attention(heads, heads.flip(-1), heads, attn_mask=mask)


FUNCTIONS = {
    "norm": lambda x: x.norm(dim=1),
    "norm 1": lambda x: x.norm(p=1, dim=1),
    "norm 3": lambda x: x.norm(p=3, dim=1),
    "norm 1.5": lambda x: x.norm(p=1.5, dim=1),
    "norm 0.5": lambda x: x.norm(p=0.5, dim=1),
    "norm inf": lambda x: x.norm(p=math.inf, dim=1),
    "norm of all": lambda x: x[0].norm(),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, dim=1),
    "vector_norm 4": lambda x: torch.linalg.vector_norm(x, 4, dim=1, keepdim=True),
    "linalg norm": lambda x: torch.linalg.norm(x, dim=1),
    "matrix_norm": lambda x: torch.linalg.matrix_norm(x.reshape(6, 2, 3)),
    "frobenius": lambda x: torch.norm(x.reshape(6, 2, 3), "fro", dim=(1, 2)),
    "normalize": lambda x: F.normalize(x, eps=1e-3),
    "normalize 1": lambda x: F.normalize(x, p=1, eps=1e-3),
    "normalize tiny": lambda x: F.normalize(x),
    "divided by norm": lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-2),
    "squash": lambda x: x * x.norm(dim=1, keepdim=True) / (1 + x.norm(dim=1, keepdim=True) ** 2),
    "cosine": lambda x: F.cosine_similarity(x, x.flip(1)),
    "cosine of one zero": lambda x: F.cosine_similarity(x, x.flip(0), eps=1e-2),
    "pairwise_distance": lambda x: F.pairwise_distance(x, x.flip(1), eps=0.0),
    "cdist": lambda x: torch.cdist(x, x),
    "cdist 1": lambda x: torch.cdist(x, x, p=1.0),
    "cdist 3": lambda x: torch.cdist(x, x, p=3.0),
    "cdist of many": lambda x: torch.cdist(x[:4].repeat(8, 1), x[:4]),
    "pdist": lambda x: F.pdist(torch.cat([x, x[:1]])),
    "dist": lambda x: torch.dist(x[0], x[0].flip(0)),
    "hypot": lambda x: torch.hypot(x, x.flip(0)),
    "complex abs": lambda x: torch.complex(x, x.flip(1)).abs(),
    "spectrum": lambda x: torch.fft.rfft(x).abs(),
    "angle": lambda x: torch.complex(x, x.flip(1)).angle(),
    "lp_pool": lambda x: F.lp_pool1d(x[None], 2, 2),
    "lp_pool2d": lambda x: F.lp_pool2d(x[None, None], 2, (1, 2)),
    "renorm": lambda x: x.renorm(2, 0, 1.0),
    "std": lambda x: x.std(1),
    "std biased": lambda x: x.std(1, unbiased=False),
    "std_mean": lambda x: sum(torch.std_mean(x, 1)),
    "var": lambda x: x.var(1),
    "standardize": lambda x: (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 0.1),
    "layer_norm": lambda x: F.layer_norm(x, (6,)),
    "rms_norm": lambda x: x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt(),
    "group_norm": lambda x: F.group_norm(x.reshape(6, 2, 3), 1),
    "instance_norm": lambda x: F.instance_norm(x[None]),
    "sqrt of relu": lambda x: x.relu().sqrt(),
    "sqrt of clamp": lambda x: x.clamp(min=1e-4).sqrt(),
    "sqrt of clamp at 0": lambda x: (x - 0.1).clamp(min=0).sqrt(),
    "sqrt of maximum": lambda x: torch.maximum(x, torch.tensor(1e-4)).sqrt(),
    "signed sqrt": lambda x: x.sign() * (x.abs() + 1e-4).sqrt(),
    "sqrt of masked": lambda x: x.masked_fill(x <= 0, 0).sqrt(),
    "sqrt of where": lambda x: torch.where(x > 0, x, 0.0).sqrt(),
    "sqrt of threshold": lambda x: F.threshold(x, 0.0, 0.0).sqrt(),
    "sqrt of hardtanh": lambda x: F.hardtanh(x - 0.1, 0.0, 2.0).sqrt(),
    "sqrt of relu6": lambda x: F.relu6(x).sqrt(),
    "sqrt of tril": lambda x: (x.abs() + 1).tril().sqrt(),
    "sqrt of pad": lambda x: F.pad(x.abs() + 1, (1, 1)).sqrt(),
    "sqrt of hardsigmoid": lambda x: F.hardsigmoid(x).sqrt(),
    "pow 0": lambda x: x**0,
    "pow 1": lambda x: x**1,
    "pow 2": lambda x: x**2,
    "pow 4": lambda x: x**4,
    "pow 1.5": lambda x: x.abs() ** 1.5,
    "pow 0.3 of relu": lambda x: x.relu() ** 0.3,
    "pow by tensor": lambda x: x.abs().clamp(max=2.5) ** (x.flip(0).abs().clamp(max=2.5) + 1),
    "pow by zero": lambda x: x.abs().clamp(max=2.5) ** x.flip(1).abs().clamp(max=2.5).floor(),
    "zero to a power": lambda x: torch.tensor([0.0, 1, 2] * 2) ** x.abs().clamp(max=2.5),
    "generalized mean": lambda x: x.clamp(min=1e-6).pow(3).mean(1).pow(1 / 3),
    "abs": torch.abs,
    "sign": lambda x: x.sign() + x,
    "copysign": lambda x: torch.copysign(x, x.flip(0)),
    "atan2": lambda x: torch.atan2(x, x.flip(0)),
    "atan2 at the origin": lambda x: torch.atan2(x, x.flip(1)),
    "acos of clamp": lambda x: (x * 1.1).clamp(-1, 1).acos(),
    "asinh": torch.asinh,
    "atan": torch.atan,
    "sinc": torch.sinc,
    "log of clamp": lambda x: x.clamp(min=1e-6).log(),
    "log1p of relu": lambda x: x.relu().log1p(),
    "xlogy": lambda x: torch.xlogy(x.relu(), x.abs() + 1),
    "logit": lambda x: torch.logit(x, 1e-3),
    "untaken log": lambda x: torch.where(x > 0, (x + 0.1).log(), x),
    "untaken sqrt": lambda x: torch.where(x > 0, (x + 0.1).relu().sqrt(), x),
    "untaken exp": lambda x: torch.where(x < 20, x.clamp(max=21).exp(), x),
    "guarded division": lambda x: torch.where(x != 0, 1 / torch.where(x != 0, x, 1.0), 0.0),
    "nan_to_num": lambda x: torch.nan_to_num((x + 0.1).log()),
    "nansum": lambda x: (x + 0.1).log().nansum(1),
    "clamp": lambda x: x.clamp(0, 1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(1),
    "clamp by tensors": lambda x: x.clamp(x.flip(0) - 0.15, x.flip(0) + 0.15),
    "maximum": lambda x: torch.maximum(x, x.flip(1)),
    "minimum": lambda x: torch.minimum(x, x.flip(1)),
    "maximum with infinity": lambda x: torch.maximum(x, torch.tensor(-math.inf)),
    "amax": lambda x: x.amax(1),
    "amin": lambda x: x.amin(1),
    "max": lambda x: x.max(1).values,
    "masked amax": lambda x: x.masked_fill(~MASK, -math.inf).amax(1).clamp(min=-500),
    "sort": lambda x: x.sort(dim=1, stable=True).values,
    "topk": lambda x: x.topk(6).values.sum(1),
    "max_pool": lambda x: F.max_pool1d(x[None], 2),
    "prod": lambda x: x.prod(1),
    "prod of all": lambda x: x[2].prod(),
    "cumprod": lambda x: x.cumprod(1),
    "det": lambda x: torch.det(x[:4].reshape(6, 2, 2)),
    "logsumexp": lambda x: x.logsumexp(1),
    "masked logsumexp": lambda x: x.masked_fill(~MASK, -math.inf).logsumexp(1).clamp(min=-500),
    "logaddexp": lambda x: torch.logaddexp(x, x.flip(1)),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "masked softmax": lambda x: x.masked_fill(~MASK, -math.inf).softmax(1).masked_fill(~MASK, 0),
    "softmax under the lowest float": lambda x: (x + (~MASK) * LOWEST).softmax(1),
    "masked log_softmax": lambda x: x.masked_fill(~MASK, -math.inf).log_softmax(1).masked_fill(~MASK, 0),
    "log_softmax": lambda x: x.log_softmax(1),
    "attention with a masked row": lambda x: attention(x, MASK),
    "attention with a row of infinities": lambda x: attention(x, torch.zeros(6, 6).masked_fill(~MASK, -math.inf)),
    "softplus": F.softplus,
    "softplus with beta": lambda x: F.softplus(x, beta=5),
    "logsigmoid": F.logsigmoid,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "mish": F.mish,
    "gelu": F.gelu,
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "elu": F.elu,
    "celu": lambda x: F.celu(x, 0.5),
    "selu": F.selu,
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "hardtanh": F.hardtanh,
    "relu6": F.relu6,
    "softsign": F.softsign,
    "softshrink": F.softshrink,
    "hardshrink": F.hardshrink,
    "glu": F.glu,
    "erf": torch.erf,
    "expm1 of clamp": lambda x: x.clamp(max=5).expm1(),
    "remainder": lambda x: x.remainder(2.0) + x.fmod(2.0),
    "rounding": lambda x: x.round() + x.floor() + x.ceil() + x.frac(),
    "smooth_l1": lambda x: F.smooth_l1_loss(x, x.flip(1), reduction="none"),
    "bce with logits": lambda x: F.binary_cross_entropy_with_logits(x, MASK.float(), reduction="none"),
    "kl_div": lambda x: F.kl_div(x.log_softmax(1), MASK.float(), reduction="none"),
}

AMBIGUOUS = {"clamp", "clamp_min", "clamp_max", "hardtanh", "max", "det"}
"""At ties and singular matrices, where functions that share an ONNX op, or releases of PyTorch, choose differently."""


class AtPoints(nn.Module):
    """Applies each named function to a parameter of its own that holds `POINTS`, and joins the results in one row."""

    def __init__(self, names):
        super().__init__()
        self.names = list(names)
        self.points = nn.ParameterList(nn.Parameter(torch.tensor(POINTS)) for _ in self.names)

    def forward(self, x):
        # The input is zero, and keeps exporters from folding the functions.
        parts = [FUNCTIONS[name](points + x[0, 0]) for name, points in zip(self.names, self.points, strict=True)]
        return torch.cat([part.reshape(1, -1) for part in parts], 1)


def assert_pytorchs_gradients(names, read):
    """Wherever PyTorch's gradient is finite, that of the model `read(module, x)` equals it."""
    module, x = AtPoints(names), np.zeros((1, 1), np.float32)
    model, results = read(module, x), module(torch.tensor(x))
    factors = normal(*results.shape)
    (results * torch.tensor(factors)).sum().backward()
    parameters = dict(module.named_parameters())
    model.compile("sgd", lambda y_pred, y: (y_pred * y).sum(1), trainable=list(parameters))
    gradients = model.gradients(x, factors)
    for name, (key, parameter) in zip(names, parameters.items(), strict=True):
        is_finite = parameter.grad.isfinite().numpy()
        found, expected = gradients[key][is_finite], parameter.grad.numpy()[is_finite]
        assert np.isfinite(found).all(), name
        if name not in AMBIGUOUS:
            np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4, err_msg=name)
