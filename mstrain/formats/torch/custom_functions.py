"""Custom autograd functions. An export drops their `backward`, so each is replaced by ordinary ops with that gradient."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from mstrain.errors import ModelError
from mstrain.formats.torch.autograd import functions_used
from mstrain.formats.torch.runs import Runner, are_close

_SCALES = (1.0, 1e-3, 30.0, 1e4)
"""A `backward` that clips, or that treats large inputs in another way, shows it at one of these."""
_RECORDED_CALLS = 8


class _Context:
    """Takes the place of autograd's `ctx`, so that `backward` can run right after `forward`."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_float, args))

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def _ignore(self, *arguments: Any) -> None:
        pass

    mark_dirty = mark_non_differentiable = set_materialize_grads = save_for_forward = _ignore


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _as_tuple(value: Any) -> tuple:
    return value if isinstance(value, tuple) else (value,)


class _Decompositions:
    """The ways to compute one function with ordinary ops."""

    def __init__(self, function: type[Function]) -> None:
        self.function, self.forward = function, function.forward
        self.takes_context = function.setup_context is Function.setup_context

    def _forward(self, args: Sequence[Any]) -> tuple[_Context, Any]:
        context = _Context(args)
        if self.takes_context:
            return context, self.forward(context, *args)
        result = self.forward(*args)
        self.function.setup_context(context, tuple(args), result)
        return context, result

    def plain(self, *args: Any) -> Any:
        """For a `backward` that gives the true gradient."""
        return self._forward(args)[1]

    def elementwise(self, *args: Any) -> Tensor:
        """For a `backward` that multiplies the gradient by a slope, as straight-through estimators do."""
        with torch.no_grad():
            context, y = self._forward([x.clone() if _is_float(x) else x for x in args])
            slopes = _as_tuple(self.function.backward(context, torch.ones_like(y)))
        for x, slope in zip(args, slopes):
            if slope is not None and _is_float(x):
                y = y + (x - x.detach()) * slope
        return y

    def choose(self, calls: Sequence[Sequence[Any]]) -> Callable:
        """A decomposition that has the function's gradients, for the arguments of `calls` and for random ones."""
        for decomposition in (self.plain, self.elementwise):
            if all(self._agrees(decomposition, args, scale) for args in calls for scale in _SCALES):
                return decomposition
        raise ModelError(
            f"the custom autograd function {self.function.__name__} cannot be taken over: its backward is neither the "
            "gradient of its forward, nor a product with a slope for each element. Write it with detach() instead."
        )

    def _agrees(self, decomposition: Callable, args: Sequence[Any], scale: float) -> bool:
        varied = [x * scale * (0.5 + torch.rand_like(x)) if _is_float(x) else x for x in args]
        for inputs in (args, varied):
            expected = _gradients(self.function.apply, inputs, scale)
            try:
                found = _gradients(decomposition, inputs, scale)
            except (RuntimeError, TypeError, AttributeError):
                return False
            # Far from its usual inputs, a function may overflow or saturate in one form and not in another.
            pairs = [pair for pair in zip(expected, found) if inputs is args or all(x.isfinite().all() for x in pair)]
            if not all(are_close(one / scale, other / scale) for one, other in pairs):
                return False
        return True


def _gradients(function: Callable, args: Sequence[Any], scale: float) -> list[Tensor]:
    """The gradients of the float arguments, for seeded random gradients of the results."""
    leaves = [x.detach().clone().requires_grad_() if _is_float(x) else x for x in args]
    results = _as_tuple(function(*(x.clone() if _is_float(x) else x for x in leaves)))
    generator = torch.Generator().manual_seed(0)
    terms = [(y * torch.randn(y.shape, generator=generator) * scale).sum() for y in results if _is_float(y)]
    floats = list(filter(_is_float, leaves))
    total: Any = sum(terms) + sum(0 * x.nan_to_num().sum() for x in floats)
    return list(torch.autograd.grad(total, floats))


def _replacing_forward(candidates: _Decompositions, replacement: Callable[[Sequence[Any], Sequence[Any]], Any]) -> Any:
    """Have the function call `replacement` with all that autograd passes, and with the user's arguments alone."""

    @functools.wraps(candidates.forward)
    def forward(*passed: Any) -> Any:
        return replacement(passed, passed[1:] if candidates.takes_context else passed)

    return mock.patch.object(candidates.function, "forward", staticmethod(forward))


def _calls_of(candidates: _Decompositions, runner: Runner) -> list[Sequence[Any]]:
    calls: list[Sequence[Any]] = []

    def noting(passed: Sequence[Any], args: Sequence[Any]) -> Any:
        if len(calls) < _RECORDED_CALLS:
            calls.append([x.detach().clone() if isinstance(x, Tensor) else x for x in args])
        return candidates.forward(*passed)

    with _replacing_forward(candidates, noting):
        functions_used(runner)
    return calls


def _with_gradients(decomposition: Callable, passed: Sequence[Any], args: Sequence[Any]) -> Any:
    with torch.enable_grad():
        return decomposition(*args)


@contextmanager
def decomposed(runner: Runner, flags: Mapping[nn.Module, bool]) -> Iterator[None]:
    """Within the block, the module's custom functions are ordinary ops with the same gradients.

    Args:
        flags: The layers' modes in training, which may use other functions than inference does.

    Raises:
        ModelError: If a function has no such form, or the module changes gradients in another way.
    """
    with (
        mock.patch.object(CheckpointFunction, "apply", lambda function, _, *args: function(*args)),
        ExitStack() as stack,
    ):
        calls: dict[type[Function], list[Sequence[Any]]] = {}
        for runner.modes in ({}, flags):
            for function in functions_used(runner):
                calls.setdefault(function, []).extend(_calls_of(_Decompositions(function), runner))
        found = [_Decompositions(function) for function in calls]
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            chosen = [candidates.choose(calls[candidates.function]) for candidates in found]
        for candidates, decomposition in zip(found, chosen):
            stack.enter_context(_replacing_forward(candidates, functools.partial(_with_gradients, decomposition)))
        yield
