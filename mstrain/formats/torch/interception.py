"""Watching the PyTorch functions that a module calls, and putting marks where training differs from inference."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from mstrain.formats.torch import layers, symbols
from mstrain.formats.torch.draws import CallSite, Draws

DETACHING = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined, unused-ignore]
# These tell something about a tensor without computing from its values.
_INSPECTIONS = ("__get__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__")
_READS = ("__bool__", "item", "tolist")
_IF_FINITE = {"isfinite": True, "isinf": False, "isnan": False}
_UPDATES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")


def written_by(name: str, args: Any, kwargs: Any) -> Tensor | None:
    """The tensor that a call of the function `name` changes in place."""
    in_place = name in _UPDATES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    target = kwargs.get("out", args[0] if in_place and args and name != "requires_grad_" else None)
    return target if isinstance(target, Tensor) else None


def asks_for_gradient(func: Callable, args: Any) -> bool:
    """Whether a call sets a tensor's `requires_grad`, as checkpointing wants for its inputs. That changes no gradient."""
    setters = Tensor.requires_grad.__set__, Tensor.requires_grad_  # type: ignore[attr-defined, unused-ignore]
    return func in setters and all(args[1:])


def owner_of(view: Tensor) -> Tensor:
    return view if view._base is None else view._base


class Interception(TorchFunctionMode):
    """While it is entered, a module computes what it does in inference, and marks what it would do in training.

    Args:
        assumes_finite: Answer checks for overflow with no. Some layers make them in training alone, where a step that is
            not finite is skipped anyway.
        always_drawn: As for `Draws`.

    Attributes:
        checks_finiteness: Whether the module branched on such a check.
        moving: The running statistics that BatchNorm would have moved.
        effects: How often it read a value or wrote through an alias.
    """

    def __init__(self, *, assumes_finite: bool = False, always_drawn: frozenset[CallSite] | None = None) -> None:
        super().__init__()
        self._assumes_finite, self.checks_finiteness = assumes_finite, False
        # For the result of a check such as `isnan(x).any()`, what it is for finite values.
        self._if_finite = WeakIdKeyDictionary()
        self.moving: list[Tensor] = []
        self.effects = 0
        self.draws = Draws(always_drawn)
        # For a tensor that has no gradient, whether it shares memory with one that has.
        self._detached = WeakIdKeyDictionary()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in DETACHING:
            return self._detach(args[0])
        if name in _INSPECTIONS and func not in (Tensor.T.__get__, Tensor.mT.__get__):  # type: ignore[attr-defined, unused-ignore]
            return func(*args, **kwargs)
        if asks_for_gradient(func, args):
            return args[0] if func is Tensor.requires_grad_ else None
        if func is Tensor.detach_:
            return args[0].copy_(layers.stopped(args[0]))
        if (drawn := self.draws.result(name, args, kwargs)) is not None:
            return drawn
        if name in _READS:
            return self._read(func, args[0])
        written = written_by(name, args, kwargs)
        if written is not None and self._detached.get(owner_of(written)):
            self.effects += 1  # A mark is a copy, so the tensor that was detached misses this change.
        if torch.is_grad_enabled():
            if written is not None and written in self._detached:
                del self._detached[written]  # What is written into it may have a gradient.
            return self._call(func, types, args, kwargs)
        args, kwargs = tree_map_only(Tensor, lambda x: x if x is written else self._detach(x), (args, kwargs))
        result = self._call(func, types, args, kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor is not written:
                self._detached.setdefault(tensor, False)
        return result

    def _call(self, func: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        if func is F.multi_head_attention_forward:
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func is F.batch_norm:
            return self._batch_norm(*args, **kwargs)
        result = layers.REPLACEMENTS.get(func, func)(*args, **kwargs)
        if isinstance(result, Tensor):
            symbols.require_simple_shape(result)
            name = getattr(func, "__name__", "")
            if name in _IF_FINITE:
                self._if_finite[result] = _IF_FINITE[name]
            elif name in ("any", "all") and args and args[0] in self._if_finite:
                self._if_finite[result] = self._if_finite[args[0]]
        return result

    def _read(self, func: Callable, x: Tensor) -> Any:
        """Python takes a tensor's value, which a trace cannot follow."""
        if x in self._if_finite:
            self.checks_finiteness = True
            if self._assumes_finite:
                return self._if_finite[x]
        self.effects += 1
        return func(x)

    def _detach(self, x: Tensor) -> Tensor:
        if x in self._detached or not x.is_floating_point():
            return x
        result = layers.stopped(x)
        self._detached[result] = True
        return result

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if running_mean is None or running_var is None:
            return layers.normalized_over_batch(input, weight, bias, eps)
        if training:
            self.moving += [running_mean, running_var]
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
