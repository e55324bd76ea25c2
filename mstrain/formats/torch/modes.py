"""Choosing the layers that are traced in training mode.

A model has one graph, which must predict what the module does in evaluation mode. Only training mode shows dropout, though.
So a layer is traced in training mode if, without its dropout and noise, it computes the same in both modes.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mstrain.errors import ModelError, refuse
from mstrain.formats.torch.interception import Interception
from mstrain.formats.torch.interface import named_tensors
from mstrain.formats.torch.runs import Runner, are_close, restored

_SAMPLES = 1024


class Modes(NamedTuple):
    """The result of choosing each layer's mode.

    Attributes:
        moving: The names of the running statistics that training moves.
        left_out: The names of the layers that are traced in evaluation mode, since they do more than drop in training.
    """

    moving: frozenset[str]
    left_out: list[str]


class _CodeSpan(NamedTuple):
    """The part of a layer's own code that runs until it calls another layer, or returns.

    Attributes:
        callee: The layer that it calls, if any.
        values: Samples of what it passes or returns.
        has_effects: Whether it drew random numbers that no mark stands for, read a tensor's value, or changed its buffers.
    """

    layer: nn.Module
    callee: nn.Module | None
    values: list[Tensor]
    has_effects: bool

    def equals(self, other: "_CodeSpan") -> bool:
        same_path = (self.layer, self.callee, len(self.values)) == (other.layer, other.callee, len(other.values))
        return same_path and all(map(are_close, self.values, other.values))


@dataclass
class _Recording:
    """The spans of code that one call of the module went through."""

    interception: Interception
    spans: list[_CodeSpan] = field(default_factory=list)
    running: list[nn.Module] = field(default_factory=list)
    error: Exception | None = None
    moving: frozenset[str] = frozenset()
    _state: Any = None

    def enter(self, layer: nn.Module, args: Any) -> None:
        if self.running:
            self._end_span(layer, args)
        self.running.append(layer)
        self._state = self._current_state()

    def leave(self, layer: nn.Module, args: Any, result: Any) -> None:
        self._end_span(None, result)
        self.running.pop()
        self._state = self._current_state() if self.running else None

    def _end_span(self, callee: nn.Module | None, values: Any) -> None:
        with torch._C.DisableTorchFunction():
            samples = [x.flatten()[:: x.numel() // _SAMPLES | 1].clone() for _, x in named_tensors(values)]
        self.spans.append(_CodeSpan(self.running[-1], callee, samples, self._state != self._current_state()))

    def _current_state(self) -> Any:
        with torch._C.DisableTorchFunction():
            buffers = [(id(x), x._version) for x in self.running[-1].buffers(recurse=False) if x.is_floating_point()]
            generator = torch.get_rng_state().numpy().tobytes()
        numpy_state: Any = np.random.get_state()
        effects = self.interception.effects + self.interception.draws.reuses
        return buffers, effects, generator, random.getstate(), numpy_state[1][0], numpy_state[2]


def _record(runner: Runner) -> _Recording:
    recording = _Recording(runner.interception())
    with runner.prepared():
        for layer in runner.module.modules():
            layer.register_forward_pre_hook(recording.enter, prepend=True)
            layer.register_forward_hook(recording.leave)
        try:
            runner.call([x.clone() for x in runner.interface.examples], recording.interception)
        except Exception as error:
            recording.error = error
        moved = set(map(id, recording.interception.moving))
        recording.moving = frozenset(name for name, x in runner.module.named_buffers() if id(x) in moved)
    return recording


def training_flags(module: nn.Module) -> dict[nn.Module, bool]:
    """Whether each layer trains: as it stands, or as `train()` leaves it if the whole module is in evaluation mode."""
    if module.training:
        return {layer: layer.training for layer in module.modules()}
    with restored(module):
        flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        try:
            module.train()
            return {layer: layer.training for layer in module.modules()}
        finally:
            for parameter, flag in flags:
                parameter.requires_grad_(flag)


def without_norms(flags: dict[nn.Module, bool]) -> dict[nn.Module, bool]:
    """The flags with those of BatchNorm layers cleared. Tracing them in training mode would only add a batch counter."""
    return {layer: flag and not isinstance(layer, _BatchNorm) for layer, flag in flags.items()}


def settle_modes(runner: Runner, flags: dict[nn.Module, bool]) -> Modes:
    """Set `runner.modes` to as many of the layers' training `flags` as leave the module's results as they are.

    Raises:
        ModelError: If the module does something in evaluation mode that a graph cannot.
    """
    names = {layer: name for name, layer in runner.module.named_modules()}
    runner.modes = {}
    reference = _record(runner)
    if reference.error:
        place = describe(reference.running[-1], names) if reference.running else "the module"
        raise ModelError(f"{place}: {reference.error}") from reference.error
    _require_repeatable(runner)
    runner.always_drawn = frozenset(reference.interception.draws.sites)
    runner.assumes_finite = not reference.interception.checks_finiteness
    norms = [layer for layer in names if isinstance(layer, _BatchNorm) and flags[layer]]
    refuse("the module cannot be taken over", _cumulative_norms(norms, names))
    modes = runner.modes = without_norms(flags)
    left_out = []
    recording = _record(runner)
    while culprit := _first_to_differ(recording, reference):
        # A layer may also act on the flag of one that it holds, or that holds it.
        layers = [culprit] if modes[culprit] else [layer for layer in culprit.modules() if modes[layer]]
        layers = layers or [layer for layer in names if modes[layer]]
        if not layers:
            raise ModelError(f"{describe(culprit, names)} runs in another way in each call, in evaluation mode too")
        modes.update(dict.fromkeys(layers, False))
        left_out.append(describe(culprit, names))
        recording = _record(runner)
    statistics = {id(x) for layer in norms for x in layer.buffers(recurse=False)}
    moving = {name for name, x in runner.module.named_buffers() if id(x) in statistics}
    return Modes(recording.moving | moving, left_out)


def _require_repeatable(runner: Runner) -> None:
    with runner.prepared():
        # A graph can draw PyTorch's random numbers, so both calls get the same.
        with torch.random.fork_rng(devices=[]):
            first = runner.call([x.clone() for x in runner.interface.examples])
        second = runner.call([x.clone() for x in runner.interface.examples])
    if not first:
        raise ModelError("the module returns no tensor")
    if first.keys() != second.keys() or not all(map(are_close, first.values(), second.values())):
        raise ModelError(
            "the module gives other results in each call, in evaluation mode too. "
            "Pass its state as inputs, and draw random numbers with PyTorch's own generator."
        )


def _cumulative_norms(norms: list[_BatchNorm], names: dict[nn.Module, str]) -> Iterator[str]:
    for layer in norms:
        if layer.momentum is None and layer.track_running_stats:
            yield f"{describe(layer, names)} has momentum=None, a cumulative average; give it a number"


def _first_to_differ(recording: _Recording, reference: _Recording) -> nn.Module | None:
    for span, expected in zip(recording.spans, reference.spans):
        if not span.equals(expected) or (span.has_effects and not expected.has_effects):
            return span.layer
    if recording.error and recording.running:
        return recording.running[-1]
    return None


def describe(layer: nn.Module, names: dict[nn.Module, str]) -> str:
    kind = type(layer).__name__
    return f"layer {names[layer]!r} ({kind})" if names[layer] else f"the module ({kind})"
