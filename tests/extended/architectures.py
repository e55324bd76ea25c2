"""Small networks with the structure of well-known ones, in plain torch.nn, and their ONNX exports.

`build(name)` gives a seeded module, `example(name, batch)` its inputs, and `export(name, path)` its file.
"""

import logging
import warnings
from contextlib import redirect_stdout
from io import StringIO

import torch
import torch.nn.functional as F
from torch import nn

CLASSES, VOCABULARY, TOKENS = 5, 50, 12


def conv(cin, cout, window=3, stride=1, groups=1, activation=nn.ReLU):
    layers = [nn.Conv2d(cin, cout, window, stride, window // 2, groups=groups, bias=False), nn.BatchNorm2d(cout)]
    return nn.Sequential(*layers, *([activation()] if activation else []))


def classifier(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


class Residual(nn.Module):
    def __init__(self, *body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class SqueezeExcite(nn.Module):
    def __init__(self, width, activation, gate):
        super().__init__()
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width // 4, 1), activation()
        self.gate = nn.Sequential(*squeeze, nn.Conv2d(width // 4, width, 1), gate())

    def forward(self, x):
        return x * self.gate(x)


def resnet():
    basic = Residual(conv(8, 8), conv(8, 8, activation=None))
    narrow = conv(8, 4, 1), conv(4, 4, 3, 2), conv(4, 16, 1, activation=None)
    bottleneck = Residual(*narrow, shortcut=conv(8, 16, 1, 2, activation=None))
    return nn.Sequential(
        conv(3, 8, 7, 2), nn.MaxPool2d(3, 2, 1), basic, nn.ReLU(), bottleneck, nn.ReLU(), classifier(16)
    )


def inverted_residuals(activation, window=3, gates=None):
    def block(cin, cout, stride):
        wide = 3 * cin
        layers = [conv(cin, wide, 1, activation=activation), conv(wide, wide, window, stride, wide, activation)]
        layers += [SqueezeExcite(wide, *gates)] if gates else []
        layers += [conv(wide, cout, 1, activation=None)]
        return Residual(*layers) if cin == cout else nn.Sequential(*layers)

    blocks = block(8, 12, 2), block(12, 12, 1)
    return nn.Sequential(conv(3, 8, 3, 2, 1, activation), *blocks, conv(12, 24, 1, 1, 1, activation), classifier(24))


class ShuffleUnit(nn.Module):
    def __init__(self, width, stride):
        super().__init__()
        half = width if stride > 1 else width // 2
        self.left = nn.Sequential(conv(half, half, 3, stride, half, None), conv(half, half, 1)) if stride > 1 else None
        self.right = nn.Sequential(conv(half, half, 1), conv(half, half, 3, stride, half, None), conv(half, half, 1))

    def forward(self, x):
        left, right = (self.left(x), x) if self.left else x.chunk(2, dim=1)
        x = torch.cat([left, self.right(right)], 1)
        batch, channels, height, width = x.shape
        return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, channels, height, width)


class DenseLayer(nn.Module):
    def __init__(self, width, growth=4):
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(width), nn.ReLU(), conv(width, 8, 1), nn.Conv2d(8, growth, 3, padding=1)
        )

    def forward(self, x):
        return torch.cat([x, self.body(x)], 1)


def densenet():
    transition = nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 1, bias=False), nn.AvgPool2d(2)
    return nn.Sequential(conv(3, 8, 3, 2), DenseLayer(8), DenseLayer(12), *transition, DenseLayer(8), classifier(12))


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp = nn.Sequential(nn.LayerNorm(width, 1e-6), *feed_forward(width))
        self.layer_scale = nn.Parameter(torch.full((width, 1, 1), 0.5))

    def forward(self, x):
        return x + self.layer_scale * self.mlp(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext():
    first = nn.Conv2d(3, 8, 4, 4), ChannelNorm(8), ConvNeXtBlock(8)
    return nn.Sequential(*first, ChannelNorm(8), nn.Conv2d(8, 16, 2, 2), ConvNeXtBlock(16), classifier(16))


def feed_forward(width, approximate="none"):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(approximate), nn.Linear(2 * width, width))


class ViT(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, 8)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, 17, width))
        self.norm, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, 4, batch_first=True)
        self.mlp = Residual(nn.LayerNorm(width), feed_forward(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CLASSES))

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        normal = self.norm(x)
        return self.head(self.mlp(x + self.attention(normal, normal, normal, need_weights=False)[0])[:, 0])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle = conv(3, 4), nn.Sequential(nn.MaxPool2d(2), conv(4, 8))
        self.bottom = nn.Sequential(nn.MaxPool2d(2), conv(8, 8), nn.ConvTranspose2d(8, 8, 2, 2))
        normalized = nn.Conv2d(16, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.LeakyReLU(0.1)
        self.rise = nn.Sequential(*normalized, nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True))
        self.out = nn.Sequential(conv(12, 4), nn.Conv2d(4, CLASSES, 1))

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(top)
        return self.out(torch.cat([top, self.rise(torch.cat([middle, self.bottom(middle)], 1))], 1))


class Detector(nn.Module):
    """A split block, pyramid pooling, a top-down neck, and boxes decoded on a grid at two strides."""

    def __init__(self):
        super().__init__()

        def unit(*shape):
            return conv(*shape, activation=nn.SiLU)

        self.stem, self.inner, self.merge = (
            nn.Sequential(unit(3, 8, 3, 2), unit(8, 8, 3, 2)),
            Residual(unit(4, 4)),
            unit(12, 8, 1),
        )
        self.down, self.pyramid, self.neck = unit(8, 8, 3, 2), unit(24, 8, 1), unit(16, 8, 1)
        self.heads = nn.ModuleList(nn.Conv2d(8, 4 + CLASSES, 1) for _ in range(2))

    def forward(self, x):
        kept, passed = self.stem(x).split(4, 1)
        fine = self.merge(torch.cat([kept, passed, self.inner(passed)], 1))
        pooled = [self.down(fine)]
        pooled += [F.max_pool2d(pooled[0], window, 1, window // 2) for window in (3, 5)]
        coarse = self.pyramid(torch.cat(pooled, 1))
        fine = self.neck(torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1))
        return torch.cat([self.decode(head(y)) for head, y in zip(self.heads, (fine, coarse))], 1)

    @staticmethod
    def decode(y):
        size = y.shape[-1]
        rows, columns = torch.meshgrid(*[torch.arange(size, dtype=y.dtype)] * 2, indexing="ij")
        centres, extents, scores = y.permute(0, 2, 3, 1).sigmoid().split([2, 2, CLASSES], -1)
        centres = (centres * 2 - 0.5 + torch.stack([columns, rows], -1)) / size
        return torch.cat([centres, (extents * 2) ** 2, scores], -1).flatten(1, 2)


def heads_first(x, heads=4):
    return x.view(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


class BertLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp, self.norms = feed_forward(width), nn.ModuleList(nn.LayerNorm(width, 1e-12) for _ in range(2))

    def forward(self, x, penalty):
        q, k, v = (heads_first(project(x)) for project in (self.query, self.key, self.value))
        attended = (q @ k.transpose(-1, -2) / 2 + penalty).softmax(-1) @ v
        x = self.norms[0](x + self.out(attended.transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.mlp(x))


class Bert(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.words, self.positions, self.types = (nn.Embedding(rows, width) for rows in (VOCABULARY, 512, 2))
        self.norm, self.layers = nn.LayerNorm(width, 1e-12), nn.ModuleList(BertLayer(width) for _ in range(2))
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, CLASSES))

    def forward(self, ids, attention_mask):
        x = self.norm(self.words(ids) + self.positions(torch.arange(ids.shape[1])) + self.types(torch.zeros_like(ids)))
        penalty = (1 - attention_mask[:, None, None].to(x.dtype)) * torch.finfo(torch.float32).min
        for layer in self.layers:
            x = layer(x, penalty)
        return self.head(x[:, 0])


class CausalAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = map(heads_first, self.qkv(x).split(x.shape[-1], -1))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))


class Gpt2(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(512, width)
        halves = (half for _ in range(2) for half in (CausalAttention(width), feed_forward(width, "tanh")))
        self.blocks = nn.Sequential(*(Residual(nn.LayerNorm(width), half) for half in halves), nn.LayerNorm(width))

    def forward(self, ids):
        return F.linear(self.blocks(self.words(ids) + self.positions(torch.arange(ids.shape[1]))), self.words.weight)


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 6)
        self.rnn = layer(6, 8, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(16, CLASSES)

    def forward(self, ids):
        return self.head(self.rnn(self.words(ids))[0][:, -1])


def audio():
    first = nn.Conv1d(1, 8, 16, 4, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(4)
    dilated = Residual(nn.Conv1d(8, 8, 3, padding=2, dilation=2, padding_mode="reflect"), nn.PReLU(8))
    last = nn.Conv1d(8, 12, 3), nn.ELU(), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(12, CLASSES)
    return nn.Sequential(*first, dilated, *last)


ARCHITECTURES = {
    "resnet": resnet,
    "mobilenet_v2": lambda: inverted_residuals(nn.ReLU6),
    "mobilenet_v3": lambda: inverted_residuals(nn.Hardswish, 5, (nn.ReLU, nn.Hardsigmoid)),
    "efficientnet": lambda: inverted_residuals(nn.SiLU, 5, (nn.SiLU, nn.Sigmoid)),
    "shufflenet": lambda: nn.Sequential(conv(3, 8, 3, 2), ShuffleUnit(8, 2), ShuffleUnit(16, 1), classifier(16)),
    "densenet": densenet,
    "convnext": convnext,
    "vit": ViT,
    "unet": UNet,
    "detector": Detector,
    "bert": Bert,
    "gpt2": Gpt2,
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "audio": audio,
}


def build(name):
    """The network in evaluation mode, with no two parameters or statistics alike, as after training."""
    torch.manual_seed(0)
    module = ARCHITECTURES[name]().eval()
    for key, values in module.state_dict().items():
        if values.is_floating_point():
            values += torch.rand_like(values) if key.endswith("running_var") else 0.05 * torch.randn_like(values)
    return module


def example(name, batch):
    """A tuple of NumPy inputs."""
    generator = torch.Generator().manual_seed(batch)
    if name not in ("bert", "gpt2", "lstm", "gru"):
        return (torch.randn(batch, *((1, 256) if name == "audio" else (3, 32, 32)), generator=generator).numpy(),)
    ids = torch.randint(VOCABULARY, (batch, TOKENS), generator=generator).numpy()
    mask = torch.arange(TOKENS) < torch.randint(3, TOKENS, (batch, 1), generator=generator)
    return (ids, mask.long().numpy()) if name == "bert" else (ids,)


def export(name, path, *, dynamo=False, fold=False, dynamic=True, opset=None):
    """Write the network with either of PyTorch's exporters. Without `dynamic` its batch size is 1."""
    return export_module(build(name), example(name, 2 if dynamic else 1), path, dynamo, fold, dynamic, opset)


def export_module(module, arrays, path, dynamo=False, fold=False, dynamic=True, opset=None):
    inputs = tuple(map(torch.from_numpy, arrays))
    names = ["x", "attention_mask"][: len(inputs)]
    if dynamo:
        options = {
            "optimize": fold,
            "dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * len(inputs) if dynamic else None,
        }
    else:
        axes = {name: {0: "batch"} for name in (*names, "y")} if dynamic else None
        options = {"do_constant_folding": fold, "dynamic_axes": axes}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
        torch.onnx.export(
            module, inputs, path, input_names=names, output_names=["y"], opset_version=opset, dynamo=dynamo, **options
        )
    return path
