"""Networks that were written after the kernels, and never profiled. Once one has been, move it to `families`."""

import torch
from torch import nn

from benchmarks.networks.families import Apply, Residual
from benchmarks.networks.tuned import conv_bn, head
from benchmarks.workloads import CLASSES, UNTUNED


class Branches(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], 1)


def rectified(layer):
    return nn.Sequential(layer, nn.ReLU())


def swap_last_axes():
    return Apply(lambda x: x.transpose(1, 2))


def alexnet():
    return nn.Sequential(
        *(rectified(nn.Conv2d(3, 37, 7, 2, 3)), nn.MaxPool2d(3, 2)),
        *(rectified(nn.Conv2d(37, 75, 5, padding=2)), nn.MaxPool2d(3, 2)),
        *(rectified(nn.Conv2d(75, 101, 3, padding=1)), nn.Flatten()),
        *(rectified(nn.Linear(101 * 16, 333)), nn.Linear(333, CLASSES)),
    )


def squeezenet():
    layers, width = [rectified(nn.Conv2d(3, 50, 3, 2))], 50
    for index, (inner, half) in enumerate(((13, 51), (13, 51), (25, 99), (25, 99))):
        expand = Branches(rectified(nn.Conv2d(inner, half, 1)), rectified(nn.Conv2d(inner, half, 3, padding=1)))
        layers += [nn.MaxPool2d(3, 2, ceil_mode=True)] * (index % 2 == 0) + [
            rectified(nn.Conv2d(width, inner, 1)),
            expand,
        ]
        width = 2 * half
    return nn.Sequential(*layers, head(width))


def inception():
    layers, width = [conv_bn(3, 35, 3, 2)], 35
    for part in (18, 29):
        lines = rectified(nn.Conv2d(part, part, (1, 7), padding=(0, 3))), nn.Conv2d(part, part, (7, 1), padding=(3, 0))
        block = Branches(
            conv_bn(width, part, 1),
            nn.Sequential(conv_bn(width, part, 1), conv_bn(part, part, 5)),
            nn.Sequential(conv_bn(width, part, 1), *lines),
            nn.Sequential(nn.AvgPool2d(3, 1, 1), conv_bn(width, part, 1)),
        )
        layers, width = [*layers, block, nn.MaxPool2d(2)], 4 * part
    return nn.Sequential(*layers, head(width))


def mobilenetv1():
    layers, width = [conv_bn(3, 19, 3, 2)], 19
    for cout, stride in ((38, 1), (77, 2), (77, 1), (154, 2), (154, 1), (307, 2), (307, 1), (614, 2)):
        layers, width = [*layers, conv_bn(width, width, 3, stride, groups=width), conv_bn(width, cout, 1)], cout
    return nn.Sequential(*layers, head(width))


def mixer():
    def mlp(width, inner):
        return nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)

    layers = [nn.Conv2d(3, 90, 6, 6), nn.Flatten(2), swap_last_axes()]
    for _ in range(3):
        layers += [Residual(nn.LayerNorm(90), swap_last_axes(), *mlp(49, 70), swap_last_axes())]
        layers += [Residual(nn.LayerNorm(90), *mlp(90, 270))]
    return nn.Sequential(*layers, Apply(lambda x: x.mean(1)), nn.Linear(90, CLASSES))


def crnn():
    images = conv_bn(1, 27, 3), nn.MaxPool2d(2), conv_bn(27, 45, 3), nn.MaxPool2d(2)
    columns = nn.Flatten(1, 2), swap_last_axes(), nn.LSTM(45 * 5, 77, batch_first=True, bidirectional=True)
    return nn.Sequential(*images, *columns, Apply(lambda pair: pair[0].mean(1)), nn.Linear(154, CLASSES))


def textcnn():
    windows = (nn.Sequential(rectified(nn.Conv1d(75, 55, k)), Apply(lambda x: x.amax(2))) for k in (3, 4, 5))
    table = nn.Embedding(UNTUNED["textcnn"].vocabulary, 75)
    return nn.Sequential(table, swap_last_axes(), Branches(*windows), nn.Linear(165, CLASSES))
