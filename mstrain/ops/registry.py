"""The table of ops. An op is one JAX function: tensors are positional, attributes keyword-only."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.graph import Node, limits
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.graph.windows import filter_perm, image_perm

Array = jax.Array
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Op:
    """An op's function, and what passes need to know of it.

    A function sees images channels-last and filters as [*space, I, O]. A node whose op has images or filters says with
    the attributes `layout` and `filter_layout` when its own differ.

    Attributes:
        host: The function gives NumPy results for NumPy arguments (see `namespace`), so it folds without compiling.
        elementwise: Each result element depends on the elements at its own position in the broadcast inputs.
        reshapes: The result is the elements of input 0, in their order.
        shape_only: The result depends on the inputs' types, not on their contents.
        weights: The inputs that are weight, bias or table slots.
        statistics: The inputs that are running statistics.
    """

    name: str
    function: Callable[..., Any]
    host: bool = False
    elementwise: bool = False
    reshapes: bool = False
    shape_only: bool = False
    weights: tuple[int, ...] = ()
    statistics: tuple[int, ...] = ()
    images: tuple[int, ...] = ()
    image_outputs: tuple[int, ...] = ()
    filters: tuple[int, ...] = ()
    filter_outputs: tuple[int, ...] = ()

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The attributes that a node may leave out, with their values."""
        parameters = inspect.signature(self.function).parameters.values()
        found = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is not p.empty}
        if self.images or self.image_outputs:
            found["layout"] = Layout.CHANNELS_LAST
        if self.filters or self.filter_outputs:
            found["filter_layout"] = FilterLayout.SIO
        return found

    def __call__(self, *inputs: Any, **attrs: Any) -> tuple[Any, ...]:
        """Run the op in the layouts that `attrs` name, and return all its outputs."""
        return self.in_layouts(self.function, inputs, attrs)

    def in_layouts(self, function: Callable[..., Any], inputs: Sequence[Any], attrs: Mapping[str, Any]) -> tuple:
        """Call the op's function or its shape rule on the transposed inputs, and transpose the results back."""
        arguments, attrs = list(inputs), dict(attrs)
        layout = attrs.pop("layout", Layout.CHANNELS_LAST) if "layout" in self.defaults else Layout.CHANNELS_LAST
        order = attrs.pop("filter_layout", FilterLayout.SIO) if "filter_layout" in self.defaults else FilterLayout.SIO
        _transpose(arguments, self.images, image_perm, layout, Layout.CHANNELS_LAST)
        _transpose(arguments, self.filters, filter_perm, order, FilterLayout.SIO)
        result = function(*arguments, **attrs)
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        _transpose(outputs, self.image_outputs, image_perm, Layout.CHANNELS_LAST, layout)
        _transpose(outputs, self.filter_outputs, filter_perm, FilterLayout.SIO, order)
        return tuple(outputs)


def _transpose(arrays: list[Any], positions: tuple[int, ...], perm: Callable, source: str, target: str) -> None:
    for position in positions if source != target else ():
        if position < len(arrays) and arrays[position] is not None:
            arrays[position] = arrays[position].transpose(perm(arrays[position].ndim, source, target))


OPS: dict[str, Op] = {}
SHAPE_RULES: dict[str, Callable[..., Any]] = {}


def op(name: str, **traits: Any) -> Callable[[F], F]:
    """Register the decorated function as the op `name`, with the `traits` that `Op` describes."""

    def register(function: F) -> F:
        if name in OPS:
            raise ValueError(f"the op {name!r} is defined twice")
        OPS[name] = Op(name, function, **traits)
        return function

    return register


def shape_rule(*names: str) -> Callable[[F], F]:
    """Register a function that gives the `SymbolicType`s of an op's outputs where sizes are dynamic.

    An op needs one only if JAX cannot trace it with symbolic dimensions: because it compares sizes, or needs those of two
    inputs to agree. A rule takes the `Constraints`, the inputs' types and all attributes, any of which may hold sizes.
    """

    def register(function: F) -> F:
        SHAPE_RULES.update(dict.fromkeys(names, function))
        return function

    return register


def attributes(node: Node) -> Mapping[str, Any]:
    """A node's attributes, with its op's defaults filled in."""
    return OPS[node.op].defaults | dict(node.attrs)


def image_channel_axis(node: Node) -> int:
    """The axis on which the images of a node have their channels: 1 or -1."""
    return 1 if attributes(node)["layout"] == Layout.CHANNELS_FIRST else -1


def inputs_read(node: Node) -> tuple[str, ...]:
    """The leading inputs, whose contents a node reads. Of the others it reads only the types."""
    return () if OPS[node.op].shape_only else node.inputs[:1] if node.op == "CastLike" else node.inputs


def contents_read(node: Node) -> tuple[str, ...]:
    """The values whose contents a node reads, through inputs or attributes."""
    inputs = inputs_read(node)
    return node.reads if inputs == node.inputs else inputs


def namespace(*arrays: Any) -> Any:
    """NumPy if no argument is a JAX array, else `jax.numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def namespace_for(shape: Sequence[int], *arrays: Any) -> Any:
    """The same for an op that makes a result of `shape`. A large one is left to JAX, so that tracing allocates nothing."""
    return jnp if math.prod(shape) > limits.FOLDED_ELEMENTS else namespace(*arrays)
