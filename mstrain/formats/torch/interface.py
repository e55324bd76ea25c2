"""From the examples of a call to named inputs, and from what a module returns to named outputs."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mstrain import checks
from mstrain.graph import Builder

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_CACHES = ("past_key_values", "cache_params")


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """The place of an input among the arguments."""

    index: int


class Interface:
    """How a module is called with a flat list of tensors. Arguments that are no arrays stay as the examples have them.

    Attributes:
        names: The name of each input.
        examples: A tensor for each, with floats as float32.
    """

    def __init__(self, module: nn.Module, examples: Sequence[Any]) -> None:
        self.names: list[str] = []
        self.examples: list[Tensor] = []
        self._kept: list[str] | None = None
        parameters = inspect.signature(module.forward).parameters
        args, kwargs = _arguments(module, parameters, examples)
        try:
            inspect.signature(module.forward).bind(*args, **kwargs)
        except TypeError as error:
            expected = ", ".join(parameters)
            raise TypeError(f"example_inputs: they do not fit forward({expected}): {error}") from error
        self._args = list(map(self._with_placeholders, _positional_names(parameters, len(args)), args))
        self._kwargs = {name: self._with_placeholders(name, arg) for name, arg in kwargs.items()}
        if not self.examples:
            raise TypeError("example_inputs: expected at least one tensor or NumPy array")
        if _is_transformers_model(module):
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            if "use_cache" in parameters or (takes_any and hasattr(module.config, "use_cache")):
                self._kwargs.setdefault("use_cache", False)

    def _with_placeholders(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            self.names.append(Builder(self.names).fresh(name))
            self.examples.append(_tensor(name, value))
            return _Placeholder(len(self.names) - 1)
        if isinstance(value, Mapping):
            return {key: self._with_placeholders(str(key), item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return _like(value, [self._with_placeholders(f"{name}_{index}", item) for index, item in enumerate(value)])
        return value

    def call(self, module: nn.Module, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """The module's outputs by name. Whatever is no tensor, such as a cache, is left out."""

        def filled(value: Any) -> Any:
            if isinstance(value, _Placeholder):
                return inputs[value.index]
            if isinstance(value, dict):
                return {key: filled(item) for key, item in value.items()}
            return _like(value, [filled(item) for item in value]) if isinstance(value, list | tuple) else value

        results = named_tensors(module(*filled(self._args), **filled(self._kwargs)))
        builder = Builder(self.names)
        outputs = {builder.fresh(name): tensor for name, tensor in results}
        return outputs if self._kept is None else {name: outputs[name] for name in self._kept}

    def keep(self, names: Sequence[str], wanted: Sequence[str] | None) -> Sequence[str]:
        """Restrict `call` to the `wanted` ones of the outputs `names`, and return the names that remain."""
        if wanted is None:
            return names
        if not wanted:
            raise ValueError("outputs: expected at least one name, got none")
        self._kept = [checks.choice("outputs", name, names) for name in dict.fromkeys(wanted)]
        return self._kept


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested dicts, dataclasses and sequences."""
    if isinstance(value, Tensor):
        yield name or "output", value
    elif fields := _fields(value):
        for key, item in fields.items():
            if key not in _CACHES:
                yield from named_tensors(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name or 'output'}_{index}")


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(zip(value._fields, value)) if isinstance(value, tuple) and hasattr(value, "_fields") else {}


def _like(sequence: list | tuple, items: list) -> Any:
    if hasattr(sequence, "_fields"):
        return type(sequence)(*items)
    return items if isinstance(sequence, list) else tuple(items)


def _is_transformers_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _arguments(
    module: nn.Module, parameters: Mapping[str, inspect.Parameter], examples: Sequence[Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The positional and the named arguments. A last dict holds named ones if its keys are names in `forward`."""
    args, kwargs = list(examples), {}
    if args and isinstance(args[-1], Mapping) and any(key in parameters for key in args[-1]):
        kwargs = dict(args.pop())
    if _is_transformers_model(module):
        # Some decoders have their cache between the ids and the mask.
        caches = (*_CACHES, "cache")
        names = [name for name, each in parameters.items() if each.kind in _POSITIONAL and name not in caches]
        if len(args) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)]):
            return (), dict(zip(names, args)) | kwargs
    return args, kwargs


def _positional_names(parameters: Mapping[str, inspect.Parameter], count: int) -> list[str]:
    names = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL][:count]
    rest = next((name for name, each in parameters.items() if each.kind is each.VAR_POSITIONAL), "")
    if count == len(names) + 1:
        return [*names, rest]
    return names + [f"{rest}_{index}" for index in range(count - len(names))]


def _tensor(name: str, example: Tensor | np.ndarray) -> Tensor:
    try:
        tensor = example if isinstance(example, Tensor) else torch.from_numpy(example.copy())
    except TypeError as error:
        raise TypeError(f"the example of {name!r}: expected numbers, got {example.dtype}") from error
    if tensor.is_complex() or not tensor.numel():
        raise ValueError(
            f"the example of {name!r}: expected some real numbers, got {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    return widened(tensor).contiguous()


def widened(tensor: Tensor) -> Tensor:
    """A copy on the CPU, with floats as float32."""
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
