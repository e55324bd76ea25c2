"""Seeded random PyTorch networks, whose examples do not mix but in BatchNorm."""

import random

import torch
import torch.nn.functional as F
from torch import nn

SMOOTH = [torch.tanh, torch.sigmoid, F.gelu, F.silu, F.softplus, F.mish, F.elu, F.softsign, torch.sin, torch.erf]
KINKED = [F.relu, F.relu6, F.leaky_relu, F.hardswish, F.hardsigmoid, torch.abs, lambda x: x.clamp(-0.5, 0.7)]
MOST_ELEMENTS = 1500


class RandomModule(nn.Module):
    """Each `step_*` method gives a function of the latest value `x` and of the earlier ones, or None if it does not fit."""

    def __init__(self, seed, depth):
        super().__init__()
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.layers, self.tensors, self.steps, self.names = nn.ModuleList(), nn.ParameterList(), [], []
        self.shape = (self.pick([1, 3, 4, 8, 17]), *(self.between(3, 9) for _ in range(self.pick([1, 2, 2, 2]))))
        values = [torch.randn(2, *self.shape)]
        choices = [name for name in dir(self) if name.startswith("step_")] + ["step_conv"] * 4 + ["step_norm"]
        while len(self.steps) < depth:
            name = self.pick(choices) if 0 < len(self.steps) < depth - 1 else self.pick(["step_conv", "step_dense"])
            self.earlier = [value.shape for value in values]
            if (step := getattr(self, name)(values[-1])) is None:
                continue
            with torch.no_grad():
                y = step(values[-1], values)
            if 2 <= y.ndim <= 5 and 2 <= y[0].numel() <= MOST_ELEMENTS:
                self.steps.append(step)
                self.names.append(f"{name[5:]} {tuple(y.shape[1:])}")
                values.append(y)

    def forward(self, x):
        values = [x]
        for step in self.steps:
            values.append(step(values[-1], values))
        return values[-1]

    def layer(self, module):
        self.layers.append(module.eval())
        return lambda x, _: module(x)

    def tensor(self, *shape):
        self.tensors.append(tensor := nn.Parameter(torch.randn(shape)))
        return tensor

    def axis(self, x):
        return self.between(1, x.ndim - 1) - self.pick([0, x.ndim])

    def each_space_axis(self, x, low, high):
        return tuple(self.between(low, high) for _ in x.shape[2:])

    def step_conv(self, x):
        if x.ndim > 2:
            groups = self.pick([1, *(count for count in (2, 4, x.shape[1]) if x.shape[1] % count == 0)])
            window, dilation = self.each_space_axis(x, 1, 3), self.pick([1, 1, 2])
            conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[x.ndim - 3](
                x.shape[1],
                groups * self.pick([1, 2, 5]),
                window,
                self.each_space_axis(x, 1, self.pick([1, 2])),
                [extent // 2 * dilation for extent in window],
                dilation,
                groups,
                self.pick([True, False]),
            )
            nn.init.normal_(conv.weight, std=conv.weight[0].numel() ** -0.5)
            return self.layer(self.pick([conv, nn.Sequential(conv, self.batch_norm(x.ndim, conv.out_channels))]))

    def step_transposed_conv(self, x):
        if x.ndim in (3, 4):
            groups, stride = self.pick([1, x.shape[1]]), self.between(1, 3)
            kind = (nn.ConvTranspose1d, nn.ConvTranspose2d)[x.ndim - 3]
            window, pad, extra = self.between(3, 4), self.between(0, 1), self.between(0, stride - 1)
            conv = kind(x.shape[1], groups * self.between(1, 3), window, stride, pad, extra, groups)
            return self.layer(self.pick([conv, nn.Sequential(conv, self.batch_norm(x.ndim, conv.out_channels))]))

    def step_dense(self, x):
        return self.layer(nn.Linear(x.shape[-1], self.pick([2, 5, 8, 16]), self.pick([True, False])))

    def randomised(self, module):
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point():
                nn.init.uniform_(tensor, 0.5, 1.5)
        return module

    def batch_norm(self, rank, channels):
        return self.randomised((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[max(rank - 3, 0)](channels))

    def step_norm(self, x):
        norms = [self.batch_norm(x.ndim, x.shape[1]), nn.PReLU(x.shape[1])]
        norms += [nn.LayerNorm(x.shape[-count:]) for count in range(1, x.ndim) if x.shape[-count:].numel() > 3]
        if x.shape[2:].numel() > 3:
            norms += [nn.GroupNorm(groups, x.shape[1]) for groups in (1, 2, x.shape[1]) if x.shape[1] % groups == 0]
        return self.layer(self.randomised(self.pick(norms)))

    def step_activation(self, x):
        function = self.pick(SMOOTH + KINKED)
        return lambda x, _: function(x)

    def step_pool(self, x):
        if x.ndim > 2 and min(x.shape[2:]) > 2:
            kind = self.pick(["Max", "Avg"])
            options = {"count_include_pad": self.pick([True, False])} if kind == "Avg" else {}
            pool = getattr(nn, f"{kind}Pool{x.ndim - 2}d")
            path = self.between(2, 3), self.between(1, 2), self.between(0, 1)
            return self.layer(pool(*path, ceil_mode=self.pick([True, False]), **options))

    def step_residual(self, x):
        index = self.pick([index for index, shape in enumerate(self.earlier) if shape == x.shape])
        function = self.pick([torch.add, torch.sub, lambda a, b: a * b.tanh(), lambda a, b: a / (2 + b.sin())])
        return lambda x, values: function(x, values[index])

    def step_block(self, x):
        inner = self.pick([self.step_norm, self.step_activation])(x)
        return lambda x, values: x + inner(x, values)

    def step_gate(self, x):
        axes = sorted({self.axis(x) % x.ndim for _ in range(2)})
        return lambda x, _: x * x.mean(axes, keepdim=True).sigmoid()

    def step_broadcast(self, x):
        shape = [self.pick([1, size]) for size in x.shape[self.between(1, x.ndim - 1) :]]
        if max(shape) > 1:
            tensor, function = self.tensor(*shape), self.pick([torch.add, torch.mul, torch.sub, torch.maximum])
            return lambda x, _: function(tensor, x)

    def step_permute(self, x):
        perm = 0, *self.random.sample(range(1, x.ndim), x.ndim - 1)
        return lambda x, _: x.permute(perm)

    def step_reshape(self, x):
        axis = self.axis(x) % x.ndim
        split = [2, -1] if x.shape[axis] % 2 == 0 else [-1, 1]
        return self.pick(
            [
                lambda x, _: x.flatten(axis, min(axis + 1, x.ndim - 1)),
                lambda x, _: x.reshape(*x.shape[:axis], *split, *x.shape[axis + 1 :]),
            ]
        )

    def step_merged_batch(self, x):
        if x.ndim > 2:
            inner, swap = self.pick([self.step_dense, self.step_conv])(x[:, 0]), self.pick([0, 1])

            def step(x, values):
                x = x.transpose(0, swap)
                y = inner(x.flatten(0, 1), values)
                return y.reshape(*x.shape[:2], *y.shape[1:]).transpose(0, swap)

            return inner and step

    def step_concat(self, x):
        axis, token = self.axis(x), self.tensor(1, *x.shape[1:])
        return self.pick(
            [
                lambda x, _: torch.cat([x, x.cos(), x], axis),
                lambda x, _: torch.cat([token.expand(x.shape[0], *token.shape[1:]), x], axis),
            ]
        )

    def step_split(self, x):
        if x.shape[axis := self.axis(x)] % 2 == 0:
            return self.pick([lambda x, _: F.glu(x, axis), lambda x, _: x.chunk(2, axis)[1]])

    def step_index(self, x):
        axis = self.axis(x)
        before, indices = (slice(None),) * (axis % x.ndim), torch.randint(x.shape[axis], (3,))
        index = self.pick([slice(None, None, 2), slice(1, None), -1, indices])
        return self.pick([lambda x, _: x[(*before, index)], lambda x, _: x.flip(axis), lambda x, _: x.roll(1, axis)])

    def step_pad(self, x):
        if x.ndim in (3, 4) and min(x.shape[2:]) > 2:
            pads = self.each_space_axis(x, 0, 2) + self.each_space_axis(x, 0, 2)
            mode = self.pick(["constant", "reflect", "replicate", "circular"])
            return lambda x, _: F.pad(x, pads, mode)

    def step_along_axis(self, x):
        axis, keep = self.axis(x), self.pick([True, False])
        if x.shape[axis] > 2:
            reduction = self.pick([torch.mean, torch.sum, torch.amax, torch.logsumexp, torch.var])
            function = self.pick(
                [torch.softmax, torch.log_softmax, torch.cumsum, lambda x, dim: F.normalize(x, dim=dim)]
            )
            return self.pick([lambda x, _: reduction(x, axis, keepdim=keep), lambda x, _: function(x, axis)])

    def step_resize(self, x):
        if x.ndim == 4:
            options = self.pick([{"scale_factor": 2.0}, {"size": self.each_space_axis(x, 2, 9)}])
            mode = self.pick(["nearest", "bilinear", "bicubic"])
            return lambda x, _: F.interpolate(x, mode=mode, **options)

    def step_attention(self, x):
        if x.ndim == 3 and x.shape[-1] % 2 == 0:
            self.layers.append(attention := nn.MultiheadAttention(x.shape[-1], 2, batch_first=True).eval())
            return lambda x, _: attention(x, x, x)[0]
        if x.ndim > 2:
            return lambda x, _: (x @ x.transpose(-1, -2) / x.shape[-1]).softmax(-1) @ x

    def step_einsum(self, x):
        if x.ndim == 3:
            weight = self.tensor(x.shape[1], 4)
            return self.pick([lambda x, _: torch.einsum("bct,co->bto", x, weight), lambda x, _: weight.T @ x])

    def step_recurrent(self, x):
        if x.ndim == 3:
            kind, both = self.pick([nn.LSTM, nn.GRU, nn.RNN]), self.pick([True, False])
            self.layers.append(layer := kind(x.shape[-1], self.pick([3, 8]), batch_first=True, bidirectional=both))
            return lambda x, _: layer(x)[0]
