"""Running a module under autograd, to find what it does to gradients that its ops do not show."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from mstrain.errors import ModelError, refuse
from mstrain.formats.torch.interception import DETACHING, asks_for_gradient, owner_of, written_by
from mstrain.formats.torch.runs import Runner


class _RunError(ModelError):
    """The module's own code has raised an exception."""


def gradient_hooks(module: nn.Module) -> Iterator[str]:
    """A reason for refusal for each layer and parameter whose gradient a hook may change."""
    for name, layer in module.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            yield f"{f'layer {name!r}' if name else 'it'} has a backward hook; remove it"
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks:
            yield f"parameter {name!r} has a hook on its gradient; remove it"


class _Guard(TorchFunctionMode):
    """Refuses hooks, and changes that autograd does not see of tensors that it does see."""

    def __init__(self) -> None:
        super().__init__()
        self._aliases = WeakIdKeyDictionary()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "register_hook":
            raise ModelError("forward puts a hook on a tensor's gradient, which cannot be taken over")
        if func == Tensor.data.__set__ or self._is_hidden(written_by(name, args, kwargs)):  # type: ignore[attr-defined, unused-ignore]
            raise ModelError(
                "forward changes a tensor in place through .data, detach() or no_grad. "
                "Compute a new one, as in x + (y - x).detach()."
            )
        if asks_for_gradient(func, args) and args[0].requires_grad:
            return args[0] if func is Tensor.requires_grad_ else None
        result = func(*args, **kwargs)
        if func in DETACHING and (args[0].requires_grad or args[0] in self._aliases):
            self._aliases[result] = True
        return result

    def _is_hidden(self, written: Tensor | None) -> bool:
        if written is None:
            return False
        owner = owner_of(written)
        return owner in self._aliases or (owner.requires_grad and not torch.is_grad_enabled())


def functions_used(runner: Runner) -> list[type[Function]]:
    """The custom functions that a backward pass would run."""
    try:
        nodes = _backward_nodes(runner, runner.interface.examples)
    except _RunError:
        if not runner.modes:
            raise
        return []  # In training mode it may want labels, say. Such layers are then traced as in inference.
    functions = dict.fromkeys(node._forward_cls for node in nodes if hasattr(node, "_forward_cls"))
    if any(function.__module__.startswith("torch._higher_order_ops") for function in functions):
        raise ModelError(
            "the branches of torch.cond and its kin are compiled out of sight, where dropout and detach() would be lost. "
            "Compute both sides, and choose with torch.where."
        )
    # An operator, such as torchvision's roi_align, becomes the ONNX op of that meaning or is refused.
    return [x for x in functions if not x.__name__.startswith("GeneratedBackwardFor_")]


def parameters_reached(runner: Runner, inputs: Sequence[Tensor]) -> set[str]:
    """The names of the parameters that a backward pass would give a gradient, if they required one.

    Raises:
        ModelError: If the module holds a parameter in a place where the copy has not replaced it.
    """
    leaves = {id(node.variable) for node in _backward_nodes(runner, inputs) if hasattr(node, "variable")}
    hidden = (name for name, parameter in runner.module.named_parameters() if id(parameter) in leaves)
    refuse("forward reads these parameters from a closure or a nested container, not as attributes", map(repr, hidden))
    return {name for name, parameter in runner.parameters.items() if id(parameter) in leaves}


def _backward_nodes(runner: Runner, examples: Sequence[Tensor]) -> list[Any]:
    """Autograd's graph for the examples.

    Raises:
        ModelError: If the module fails, or changes gradients in a way that a graph cannot.
    """
    floats = [x for x in runner.parameters.values() if x.is_floating_point()]
    with runner.prepared():
        inputs = [x.clone().requires_grad_(x.is_floating_point()).clone() for x in examples]
        try:
            for x in floats:
                x.requires_grad_(True)
            with _Guard():
                outputs = [y.view_as(y) for y in runner.interface.call(runner.module, inputs).values()]
        except ModelError:
            raise
        except Exception as error:
            raise _RunError(f"the module fails on the examples, as float32 on the CPU: {error}") from error
        finally:
            for x in floats:
                x.requires_grad_(False)
    pending = [y.grad_fn for y in outputs if y.grad_fn]
    seen = set(pending)
    for node in pending:
        for following, _ in node.next_functions:
            if following and following not in seen:
                seen.add(following)
                pending.append(following)
    return pending
