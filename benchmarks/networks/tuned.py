"""The seven networks that the kernels were profiled on. No dropout, so that runs are comparable."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import CLASSES, VOCABULARY, batches


def conv_bn(cin, cout, k, stride=1, groups=1, act=nn.ReLU):
    layers = [nn.Conv2d(cin, cout, k, stride, k // 2, groups=groups, bias=False), nn.BatchNorm2d(cout)]
    return nn.Sequential(*layers, *([act(inplace=True)] if act else []))


def head(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


class BasicBlock(nn.Module):
    """Residual block, with a 1x1 projection shortcut where the shape changes."""

    def __init__(self, cin, cout, stride):
        super().__init__()
        self.body = nn.Sequential(conv_bn(cin, cout, 3, stride), conv_bn(cout, cout, 3, act=None))
        self.skip = conv_bn(cin, cout, 1, stride, act=None) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x), inplace=True)


def stage(cin, cout, blocks, stride):
    return nn.Sequential(BasicBlock(cin, cout, stride), *(BasicBlock(cout, cout, 1) for _ in range(blocks - 1)))


class InvertedResidual(nn.Module):
    def __init__(self, cin, cout, stride, expand):
        super().__init__()
        mid = cin * expand
        self.residual = stride == 1 and cin == cout
        self.body = nn.Sequential(
            *([conv_bn(cin, mid, 1, act=nn.ReLU6)] if expand > 1 else []),
            conv_bn(mid, mid, 3, stride, groups=mid, act=nn.ReLU6),
            conv_bn(mid, cout, 1, act=None),
        )

    def forward(self, x):
        return x + self.body(x) if self.residual else self.body(x)


class EncoderLayer(nn.Module):
    def __init__(self, width, heads, ffn):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.ffn = nn.Sequential(nn.Linear(width, ffn), nn.GELU(), nn.Linear(ffn, width))
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)

    def forward(self, x):
        length, width = int(x.shape[1]), int(x.shape[2])
        q, k, v = (
            f(x).view(-1, length, self.heads, width // self.heads).transpose(1, 2)
            for f in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(-1, length, width)
        x = self.norm1(x + self.out(attended))
        return self.norm2(x + self.ffn(x))


class MiniLM(nn.Module):
    """BERT encoder on full-length sequences: no attention mask, no token types."""

    def __init__(self, width=384, length=64):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.norm = nn.LayerNorm(width, 1e-12)
        self.layers = nn.Sequential(*(EncoderLayer(width, 12, 1536) for _ in range(6)))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, ids):
        return self.head(self.layers(self.norm(self.tokens(ids) + self.positions)).mean(1))


def mlp():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, CLASSES))


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, CLASSES)),
    )


def resnet20():
    return named(
        stem=conv_bn(3, 16, 3),
        layer1=stage(16, 16, 3, 1),
        layer2=stage(16, 32, 3, 2),
        layer3=stage(32, 64, 3, 2),
        head=head(64),
    )


def mobilenetv2():
    table = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    blocks, cin = [], 32
    for expand, cout, repeats, stride in table:
        for i in range(repeats):
            blocks.append(InvertedResidual(cin, cout, 1 if i else stride, expand))
            cin = cout
    return named(
        stem=conv_bn(3, 32, 3, 2, act=nn.ReLU6),
        blocks=nn.Sequential(*blocks),
        top=conv_bn(320, 1280, 1, act=nn.ReLU6),
        head=head(1280),
    )


def dscnn():
    stem = nn.Sequential(nn.Conv2d(1, 64, (10, 4), 2, (5, 1), bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True))
    blocks = (nn.Sequential(conv_bn(64, 64, 3, groups=64), conv_bn(64, 64, 1)) for _ in range(4))
    return named(stem=stem, blocks=nn.Sequential(*blocks), head=head(64))


def resnet18_tail():
    model = named(
        stem=nn.Sequential(conv_bn(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)),
        layer1=stage(64, 64, 2, 1),
        layer2=stage(64, 128, 2, 2),
        layer3=stage(128, 256, 2, 2),
        layer4=stage(256, 512, 2, 2),
        head=head(512),
    )
    # Stand in for pretraining: give the frozen BatchNorm layers real statistics.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.from_numpy(batches("resnet18_tail", 1)[0][0][:4]))
    model[:4].requires_grad_(False)
    return model.eval()


minilm = MiniLM
