"""Other families of networks, with odd sizes. They were profiled too, and prompted general changes."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks.tuned import conv_bn, head
from benchmarks.workloads import CLASSES, FAMILIES


class Residual(nn.Module):
    def __init__(self, *body, skip=None):
        super().__init__()
        self.body, self.skip = nn.Sequential(*body), skip or nn.Identity()

    def forward(self, x):
        return self.skip(x) + self.body(x)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class SqueezeExcite(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, inner, 1), nn.SiLU()
        self.gate = nn.Sequential(*squeeze, nn.Conv2d(inner, width, 1), nn.Sigmoid())

    def forward(self, x):
        return x * self.gate(x)


class DenseLayer(nn.Module):
    def __init__(self, width, growth):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.BatchNorm2d(width), nn.ReLU(), conv_bn(width, 4 * growth, 1)),
            nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False),
        )

    def forward(self, x):
        return torch.cat([x, self.body(x)], 1)


class Attention(nn.Module):
    """Attention spelled out, with one projection for queries, keys and values."""

    def __init__(self, width, heads, length, causal):
        super().__init__()
        self.shape = (-1, length, heads, width // heads)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("future", torch.ones(length, length).triu(1).bool() if causal else None)

    def forward(self, x):
        q, k, v = (part.view(self.shape).transpose(1, 2) for part in self.qkv(x).split(self.out.in_features, -1))
        scores = q @ k.transpose(-1, -2) * self.shape[-1] ** -0.5
        if self.future is not None:
            scores = scores.masked_fill(self.future, float("-inf"))
        return self.out((F.softmax(scores, -1) @ v).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, embed, width, heads, length, depth, gelu, causal):
        super().__init__()
        self.embed, self.positions = embed, nn.Parameter(0.02 * torch.randn(1, length, width))
        layers = []
        for _ in range(depth):
            expand = nn.Linear(width, 4 * width), nn.GELU(gelu), nn.Linear(4 * width, width)
            layers += [Residual(nn.LayerNorm(width), Attention(width, heads, length, causal))]
            layers += [Residual(nn.LayerNorm(width), *expand)]
        self.layers, self.head = nn.Sequential(*layers, nn.LayerNorm(width)), nn.Linear(width, CLASSES)

    def forward(self, x):
        return self.head(self.layers(self.embed(x) + self.positions)[:, -1])


def vgg():
    layers = []
    for cin, cout in ((3, 21), (21, 43), (43, 85)):
        layers += [nn.Conv2d(cin, cout, 3, padding=1), nn.ReLU(), nn.Conv2d(cout, cout, 3, padding=1), nn.ReLU()]
        layers += [nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(85 * 9, 200), nn.ReLU(), nn.Linear(200, CLASSES))


def bottleneck():
    layers, cin = [conv_bn(3, 40, 7, 2), nn.MaxPool2d(3, 2, 1)], 40
    for mid, stride in ((26, 1), (26, 1), (52, 2), (52, 1), (104, 2), (104, 1)):
        body = conv_bn(cin, mid, 1), conv_bn(mid, mid, 3, stride, groups=2), conv_bn(mid, 4 * mid, 1, act=None)
        skip = conv_bn(cin, 4 * mid, 1, stride, act=None) if cin != 4 * mid else None
        layers, cin = [*layers, Residual(*body, skip=skip), nn.ReLU()], 4 * mid
    return nn.Sequential(*layers, head(cin))


def efficientnet():
    layers, cin = [conv_bn(3, 19, 3, 2, act=nn.Hardswish)], 19
    for cout, k, stride in ((19, 3, 1), (27, 3, 2), (27, 5, 1), (45, 5, 2), (45, 5, 1), (77, 3, 2)):
        mid = 4 * cin
        body = conv_bn(cin, mid, 1, act=nn.SiLU), conv_bn(mid, mid, k, stride, groups=mid, act=nn.SiLU)
        body += SqueezeExcite(mid, cin // 4), conv_bn(mid, cout, 1, act=None)
        layers, cin = [*layers, (Residual if cin == cout else nn.Sequential)(*body)], cout
    return nn.Sequential(*layers, conv_bn(cin, 300, 1, act=nn.Hardswish), head(300))


def densenet():
    layers, width = [nn.Conv2d(3, 22, 3, padding=1, bias=False)], 22
    for _ in range(3):
        layers += [DenseLayer(width + 11 * i, 11) for i in range(3)]
        width += 33
        layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width // 2, 1, bias=False), nn.AvgPool2d(2)]
        width //= 2
    return nn.Sequential(*layers, head(width))


def convnext():
    layers = []
    for cin, width, patch in ((3, 44, 4), (44, 88, 2)):
        layers.append(nn.Conv2d(cin, width, patch, patch))
        for _ in range(2):
            mix = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            to_last, to_first = Apply(lambda x: x.permute(0, 2, 3, 1)), Apply(lambda x: x.permute(0, 3, 1, 2))
            layers.append(Residual(nn.Conv2d(width, width, 7, padding=3, groups=width), to_last, *mix, to_first))
    return nn.Sequential(*layers, head(88))


def conv1d():
    layers = []
    for cin, cout, k, dilation in ((9, 30, 7, 1), (30, 50, 5, 2), (50, 70, 3, 4)):
        layers += [nn.Conv1d(cin, cout, k, dilation=dilation), nn.BatchNorm1d(cout), nn.LeakyReLU(), nn.MaxPool1d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(70, CLASSES))


def vit():
    embed = nn.Sequential(nn.Conv2d(3, 120, 8, 8), Apply(lambda x: x.flatten(2).transpose(1, 2)))
    return Transformer(embed, 120, 5, 36, 4, "none", causal=False)


def gpt():
    return Transformer(nn.Embedding(FAMILIES["gpt"].vocabulary, 216), 216, 6, 50, 3, "tanh", causal=True)


def tabular():
    layers = []
    for cin, cout in ((93, 301), (301, 301), (301, 77)):
        layers += [nn.Linear(cin, cout), nn.BatchNorm1d(cout), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(77, CLASSES))
