"""Seeded random PyTorch networks with shared weights and dynamic sizes."""

import contextlib
import math
import random
import warnings

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from torch import nn

from tests.extended.modules import to_onnx
from tests.extended.passes.random_modules import RandomModule

MOST_ELEMENTS = 400_000
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33, 40]
VOCABULARY = 23


class SharingModule(RandomModule):
    """A network that runs on `example`, and on the `far` inputs, which differ from it along the `dynamic` axes."""

    def __init__(self, seed, depth=7):
        nn.Module.__init__(self)
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.layers, self.tensors, self.steps, self.names = nn.ModuleList(), nn.ParameterList(), [], []
        self.example, *self.far = self.inputs()
        runs = [[x] for x in (self.example, self.far[0])]
        choices = [name for name in dir(self) if name.startswith("step_")]
        choices += ["step_conv", "step_again", "step_tied_conv", "step_tied_dense", "step_norm"] * 3
        while len(self.steps) < depth:
            if runs[0][-1].dtype == torch.int64:
                name = "embedding"
            else:
                name = self.pick(choices if self.steps else ["step_conv", "step_dense", "step_tied_conv"])
            self.try_step(name, runs)
        self.extra = self.random.sample(range(2, depth), self.pick([0, 0, 1, 2]))
        self.eval()

    def inputs(self):
        """The example, then inputs that are much larger, that have another batch, and that are small."""
        kind, channels = self.pick(["image"] * 5 + ["signal"] * 2 + ["sequence", "tokens"]), self.pick(CHANNELS)
        space = {"image": (2, 3), "signal": (2,)}.get(kind, (1,))
        self.dynamic = self.pick([(), (), (0,), (0,), (0, *space), (0, *space), (0, *space), (0, space[-1])])
        shape = {"image": [2, channels, 0, 0], "signal": [2, channels, 0], "sequence": [2, 0, channels]}.get(
            kind, [2, 0]
        )
        # Lite has other kernels for sizes that are fixed and large.
        sizes = (6, 14) if len(self.dynamic) > 1 else self.pick([(6, 14), (45, 56)])
        for axis in space:
            shape[axis] = self.between(*sizes)
        shapes = [shape]
        large = (40, 75) if kind == "image" else (130, 600)
        for batch, sizes in ((1, large), (5, (15, 33)), (3, (1, 5))):
            wanted = {0: batch} | {axis: self.between(*sizes) for axis in space}
            shapes.append([wanted[axis] if axis in self.dynamic else size for axis, size in enumerate(shape)])
        return [torch.randint(VOCABULARY, shape) if kind == "tokens" else torch.randn(shape) for shape in shapes]

    def try_step(self, name, runs):
        """Keep a step if it suits the example and the large input."""
        kept = len(self.layers), len(self.tensors)
        self.earlier = [value.shape for value in runs[0]]
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                step = getattr(self, name)(runs[0][-1])
                results = [step(values[-1], values) for values in runs] if step else []
        except (RuntimeError, ValueError, IndexError, AssertionError, TypeError):
            results = []
        if results and all(
            2 <= y.ndim <= 5 and 2 <= y[0].numel() <= MOST_ELEMENTS and y.isfinite().all() for y in results
        ):
            self.steps.append(step)
            self.names.append(f"{name.removeprefix('step_')} {tuple(results[0].shape[1:])}")
            for values, y in zip(runs, results):
                values.append(y)
        else:
            self.layers, self.tensors = self.layers[: kept[0]], nn.ParameterList(list(self.tensors)[: kept[1]])

    def forward(self, x):
        values = [x]
        for step in self.steps:
            values.append(step(values[-1], values))
        return values[-1], *(values[index] for index in self.extra)

    def onnx(self):
        return to_onnx(self, self.example, dynamic=self.dynamic, fold=bool(len(self.tensors) % 2))

    def weight(self, *shape):
        tensor = self.tensor(*shape)
        nn.init.normal_(tensor, std=math.prod(shape[1:]) ** -0.5)
        return tensor

    def embedding(self, _):
        table = self.tensor(VOCABULARY, self.pick(CHANNELS[1:]))
        positions = self.tensor(600, table.shape[1])
        tied = self.pick([lambda x: x, lambda x: F.linear(x.tanh(), table)])
        return lambda ids, _: tied(F.embedding(ids, table) + positions[: ids.shape[1]])

    def groups(self, x):
        return self.pick([1, 1, *(count for count in (2, 3, 4, x.shape[1]) if x.shape[1] % count == 0)])

    def path(self, x, window):
        """Strides, pads and dilations. Some pads are as long as the window."""
        dilations = self.each_space_axis(x, 1, self.pick([1, 1, 2, 4]))
        same = tuple(taps // 2 * dilation for taps, dilation in zip(window, dilations))
        pads = self.pick([same, same, self.each_space_axis(x, 0, 1), self.each_space_axis(x, 0, 3)])
        return self.each_space_axis(x, 1, self.pick([1, 1, 2, 3])), pads, dilations

    def filter(self, x, groups):
        window = self.pick([self.each_space_axis(x, 1, 5), (self.pick([1, 2, 3, 3, 3, 5, 7]),) * (x.ndim - 2)])
        outputs = self.pick(CHANNELS) if groups == 1 else groups * self.pick([1, 1, 2, 3])
        return self.weight(outputs, x.shape[1] // groups, *window)

    def step_conv(self, x):
        if x.ndim > 2 and x.shape[1] <= 64:
            weight = self.filter(x, groups := self.groups(x))
            bias, path = self.pick([None, self.tensor(len(weight))]), self.path(x, weight.shape[2:])
            conv, after = getattr(F, f"conv{x.ndim - 2}d"), self.pick([lambda x: x, F.relu, F.relu6])
            norm = self.layer(self.pick([nn.Identity(), self.batch_norm(x.ndim, len(weight))]))
            return lambda x, _: after(norm(conv(x, weight, bias, *path, groups), None))

    def step_transposed_conv(self, x):
        if x.ndim in (3, 4) and x.shape[1] <= 64:
            groups, window = self.groups(x), self.each_space_axis(x, 1, self.pick([4, 7]))
            weight = self.weight(x.shape[1], self.pick(CHANNELS if groups == 1 else [1, 1, 2]), *window)
            bias, (strides, pads, dilations) = self.tensor(groups * weight.shape[1]), self.path(x, window)
            extra, conv = (
                [self.between(0, stride - 1) for stride in strides],
                getattr(F, f"conv_transpose{x.ndim - 2}d"),
            )
            return lambda x, _: conv(x, weight, bias, strides, pads, extra, groups, dilations)

    def step_again(self, x):
        """An earlier step, with its weights, on a value that may have another size."""
        return self.pick(self.steps)

    def step_tied_conv(self, x):
        """One filter on two paths, or in a convolution and its transpose."""
        if x.ndim in (3, 4) and x.shape[1] <= 64:
            weight = self.filter(x, groups := self.groups(x))
            bias, (first, second) = self.tensor(len(weight)), (self.path(x, weight.shape[2:]) for _ in range(2))
            conv, back = (getattr(F, f"{kind}{x.ndim - 2}d") for kind in ("conv", "conv_transpose"))
            space = tuple(range(2, x.ndim))

            def two_paths(x, _):
                context = conv(x.sin(), weight, bias, *second, groups).mean(space, keepdim=True)
                return conv(x, weight, bias, *first, groups) + context

            def autoencoder(x, _):
                return back(conv(x, weight, bias, *first, groups).tanh(), weight, None, *first[:2], 0, groups, first[2])

            return self.pick([two_paths, autoencoder])

    def step_tied_dense(self, x):
        if x.shape[-1] <= 200:
            weight = self.weight(self.pick([*CHANNELS, 130]), x.shape[-1])
            return self.pick(
                [
                    lambda x, _: F.linear(x, weight).tanh() @ weight,
                    lambda x, _: F.linear(x, weight) * F.linear(x.mean(-2, keepdim=True) if x.ndim > 2 else -x, weight),
                    lambda x, _: F.linear(x, weight) + weight.sum(1),
                ]
            )

    def step_dense(self, x):
        if x.shape[-1] <= 200:
            return self.layer(nn.Linear(x.shape[-1], self.pick([*CHANNELS, 130]), self.pick([True, False])))

    def step_prelu(self, x):
        return self.layer(self.randomised(nn.PReLU(self.pick([1, x.shape[1], x.shape[1]]))))

    def step_channel_scale(self, x):
        scale, shift = (self.tensor(x.shape[1], *[1] * (x.ndim - 2)) for _ in range(2))
        return lambda x, _: x * scale + shift

    def step_instance_norm(self, x):
        if x.ndim in (3, 4) and x.shape[2:].numel() > 8:
            return self.layer(
                self.randomised((nn.InstanceNorm1d, nn.InstanceNorm2d)[x.ndim - 3](x.shape[1], affine=True))
            )

    def step_global_pool(self, x):
        if x.ndim == 4:
            return self.pick(
                [lambda x, _: F.adaptive_avg_pool2d(x, 1), lambda x, _: x * x.amax((2, 3), True).sigmoid()]
            )

    def step_wide_pool(self, x):
        if x.ndim in (3, 4):
            window, strides = self.each_space_axis(x, 1, 5), self.each_space_axis(x, 1, 3)
            path = window, strides, [self.between(0, taps // 2) for taps in window]
            largest, mean = (getattr(F, f"{kind}_pool{x.ndim - 2}d") for kind in ("max", "avg"))
            dilation, rounds_up, counts_pads = self.pick([1, 1, 2]), self.pick([True, False]), self.pick([True, False])
            return self.pick(
                [
                    lambda x, _: largest(x, *path, dilation, rounds_up),
                    lambda x, _: mean(x, *path, rounds_up, counts_pads),
                ]
            )

    def step_stacked_lstm(self, x):
        if x.ndim == 3 and x.shape[-1] <= 64:
            units, both = self.pick([8, 16, 24, 5]), self.pick([True, False])
            self.layers.append(lstm := nn.LSTM(x.shape[-1], units, 2, batch_first=True, bidirectional=both))
            return self.pick([lambda x, _: lstm(x)[0], lambda x, _: lstm(x)[1][0].transpose(0, 1)])

    def step_masked(self, x):
        axis = self.axis(x)
        return self.pick(
            [
                lambda x, _: torch.where(x > x.mean(axis, keepdim=True) + 0.01, x, x.mean(axis, keepdim=True) + 0.01),
                lambda x, _: x * torch.rsqrt(x.square().mean(axis, keepdim=True) + 0.1),
                lambda x, _: x - x.amin(axis, keepdim=True),
            ]
        )

    def step_as_sequence(self, x):
        if x.ndim > 2 and x.shape[2:].numel() < 200:
            return lambda x, _: x.flatten(2).transpose(1, 2)

    def step_pixel_shuffle(self, x):
        if x.ndim == 4 and x.shape[1] % 4 == 0:
            return self.pick(
                [
                    lambda x, _: F.pixel_shuffle(x, 2),
                    lambda x, _: x.reshape(x.shape[0], 2, -1, *x.shape[2:]).transpose(1, 2).reshape(x.shape),
                ]
            )

    def step_skip_connection(self, x):
        """Resize to an earlier image and join it, as a U-Net does."""
        images = [index for index, shape in enumerate(self.earlier) if len(shape) == 4]
        if x.ndim == 4 and images:
            index, mode = self.pick(images), self.pick(["nearest", "bilinear"])
            options = {"align_corners": self.pick([True, False])} if mode == "bilinear" else {}
            return lambda x, values: torch.cat(
                [F.interpolate(x, values[index].shape[2:], mode=mode, **options), values[index]], 1
            )

    def step_resize(self, x):
        if x.ndim in (3, 4):
            options = self.pick(
                [{"scale_factor": self.pick([2.0, 2.0, 3.0, 0.5, 1.5])}, {"size": self.each_space_axis(x, 2, 9)}]
            )
            mode = self.pick(["nearest", "linear"] if x.ndim == 3 else ["nearest", "bilinear", "bilinear", "bicubic"])
            options |= {} if mode == "nearest" else {"align_corners": self.pick([True, False, False])}
            return lambda x, _: F.interpolate(x, mode=mode, **options)

    def step_by_size(self, x):
        """What follows from a size: a pad to a multiple, a cut, a half, or a mean by division."""
        axis, multiple = self.between(1, x.ndim - 1), self.pick([4, 16, 64])
        before, after = (slice(None),) * axis, (0, 0) * (x.ndim - 1 - axis)
        return self.pick(
            [
                lambda x, _: F.pad(x, (*after, 0, (multiple - x.shape[axis] % multiple) % multiple)),
                lambda x, _: x[(*before, slice(None, multiple))],
                lambda x, _: x[(*before, slice(x.shape[axis] // 2, None))],
                lambda x, _: x + x.sum(axis, keepdim=True) / x.shape[axis],
            ]
        )

    def step_causal_attention(self, x):
        if x.ndim == 3:

            def step(x, _):
                places = torch.arange(x.shape[1])
                scores = (x @ x.transpose(1, 2) / x.shape[2]).masked_fill(places[:, None] < places, -math.inf)
                return scores.softmax(-1) @ x

            return step

    def judged(self, x):
        """The outputs in float64, and how far each may be missed. None where PyTorch has no finite answer."""
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                rounded = self.float()(x)
                exact = self.double()(x.double() if x.is_floating_point() else x)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return None
        finally:
            self.float()
        if not all(y.numel() and y.isfinite().all() for y in exact):
            return None
        allowed = [
            max(1e-3 * y.abs().max().item(), 100 * (y - near).abs().max().item(), 1e-5)
            for y, near in zip(exact, rounded)
        ]
        return [y.numpy() for y in exact], allowed


def misses(found, expected, allowed):
    """How each of the outputs `found` is wrong."""
    for index, (values, truth, limit) in enumerate(zip(found, expected, allowed, strict=True)):
        if values.shape != truth.shape:
            yield f"output {index} has the shape {values.shape}, not {truth.shape}"
        elif not (error := np.abs(values - truth).max()) <= limit:
            yield f"output {index} is off by {error:.3g}, past {limit:.3g}"


def network_and_answers(seed):
    """A network's ONNX file, and each input on which ONNX Runtime and PyTorch agree, with what `misses` needs.

    PyTorch's exporter writes some sizes of its example into the file, which is then another function.
    """
    module = SharingModule(seed)
    source, cases = module.onnx(), []
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    options.intra_op_num_threads = 1
    try:
        runtime = onnxruntime.InferenceSession(source, options)
    except Fail:
        return module, source, []
    for x in [module.example, *module.far] if module.dynamic else [module.example]:
        if answer := module.judged(x):
            with contextlib.suppress(Fail, InvalidArgument, RuntimeException):
                if not any(misses(runtime.run(None, {"x": x.numpy()}), *answer)):
                    cases.append((x.numpy(), *answer))
    return module, source, cases
