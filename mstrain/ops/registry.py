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

from mstrain.graph import Node, limits, narrow_dtype
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.graph.registry import Registry
from mstrain.graph.symbolic import Dims, UndecidedError
from mstrain.graph.windows import filter_perm, image_perm
from mstrain.ops.axes import ELEMENTWISE, Attributes, AxisMap, MappedAxis, NodeRanks, NodeShapes

Array = jax.Array
F = TypeVar("F", bound=Callable[..., Any])

NO_AXIS_MAP = AxisMap()
_IMPLIED_TRAITS: dict[str, dict[str, Any]] = {
    "elementwise": {"axes": ELEMENTWISE},
    "quantizes": {"value_inputs": (0,)},
    "resamples": {"value_inputs": (0,)},
    "identity": {"rearranges": True},
    "casts": {"rearranges": True},
    "reshapes": {"rearranges": True},
    "rearranges": {"copies": True},
    "copies": {"selects": True},
}
"""What an op with each trait need not declare. A trait comes after those that imply it."""


@dataclass(frozen=True)
class Op:
    """An op's function, and what passes need to know of it.

    A function sees images channels-last and filters as [*space, I, O]. A node whose op has images or filters says with
    the attributes `layout` and `filter_layout` when its own differ.

    Attributes:
        host: The function gives NumPy results for NumPy arguments (see `namespace`), so it folds without compiling.
        axes: What it does with the axes of its inputs.
        dtypes: For each output, a dtype or the position of the input whose dtype it has; or a function from the attributes
            to these. The last stands for all further outputs. An attribute `dtype` takes precedence.
        elementwise: Each result element depends on the elements at its own position in the broadcast inputs.
        selects: Each result element is an element of the `value_inputs`, or padding.
        copies: It selects by its attributes alone, and pads nothing.
        rearranges: It copies each element of input 0 once.
        reshapes: It rearranges, and the elements keep their order.
        identity: It rearranges, and in a prediction its result is input 0.
        casts: It rearranges by nothing but a change of dtype.
        quantizes: It converts input 0 to or from levels. The other inputs are a scale and a zero point.
        resamples: Each result element is a weighted mean, or the largest, of some elements of input 0.
        product: It is a matrix product or a convolution of inputs 0 and 1, or of all inputs if it has no bias slot.
        normalizes: It is a normalisation layer, with a scale and an offset as inputs 1 and 2.
        recurrent: It is a recurrent layer with the inputs that `ops.recurrent` describes.
        loops: It runs the subgraph `body` repeatedly, and carries its first `carried` inputs from round to round.
        stochastic: It stands for random numbers, which `passes.draws` switches on. It is never folded.
        shape_only: The result depends on the inputs' types, not on their contents.
        type_only: The last inputs, of which it reads only the types.
        value_inputs: The inputs whose elements reach the result, if others are indices, conditions, bounds or scales.
        weights: The inputs that are weight, bias or table slots.
        statistics: The inputs that are running statistics.
        state: For an optimizer, the names of the inputs that it updates. It returns the next value of each that is present.
        scalars: For an optimizer, the names of the inputs of which it uses only the first element. It is elementwise in
            the others, which have one shape.
    """

    name: str
    function: Callable[..., Any]
    host: bool = False
    axes: AxisMap = NO_AXIS_MAP
    dtypes: tuple[Any, ...] | Callable[[Attributes], tuple[Any, ...]] = (0,)
    elementwise: bool = False
    selects: bool = False
    copies: bool = False
    rearranges: bool = False
    reshapes: bool = False
    identity: bool = False
    casts: bool = False
    quantizes: bool = False
    resamples: bool = False
    product: bool = False
    normalizes: bool = False
    recurrent: bool = False
    loops: bool = False
    stochastic: bool = False
    shape_only: bool = False
    type_only: tuple[int, ...] = ()
    value_inputs: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    statistics: tuple[int, ...] = ()
    state: tuple[str, ...] = ()
    scalars: tuple[str, ...] = ()
    images: tuple[int, ...] = ()
    image_outputs: tuple[int, ...] = ()
    filters: tuple[int, ...] = ()
    filter_outputs: tuple[int, ...] = ()

    @property
    def is_predicate(self) -> bool:
        """Whether it is a comparison or a logical op."""
        return self.elementwise and self.dtypes == (bool,)

    @property
    def is_convolution(self) -> bool:
        """Whether it is a layer with a filter."""
        return bool(self.filters and self.weights)

    @property
    def is_affine(self) -> bool:
        """Whether it is a dense layer or a convolution: a product with a bias as input 2."""
        return self.product and 2 in self.weights

    @property
    def keeps_elements(self) -> bool:
        """Whether its result is input 0, perhaps in another dtype."""
        return self.identity or self.casts

    @property
    def is_optimizer(self) -> bool:
        """Whether it updates a weight. Its first inputs are then `weight`, `gradient` and `rate`."""
        return bool(self.state)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        parameters = inspect.signature(self.function).parameters.values()
        return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    def arrange(self, **inputs: str) -> tuple[str, ...]:
        """The inputs of a node, from values by input name."""
        count = 1 + max(map(self.input_names.index, inputs))
        return tuple(inputs.get(name, "") for name in self.input_names[:count])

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
    if source == target:
        return
    for position in positions:
        if position < len(arrays) and arrays[position] is not None:
            arrays[position] = arrays[position].transpose(perm(arrays[position].ndim, source, target))


OPS: dict[str, Op] = {}
SHAPE_RULES = Registry[Callable[..., Any]]()
shape_rule = SHAPE_RULES.register
"""Register a function that gives the `SymbolicType`s of an op's outputs where sizes are dynamic.

An op needs one only if JAX cannot trace it with symbolic dimensions: because it compares sizes, or needs those of two
inputs to agree. A rule takes the `Constraints`, the inputs' types and all attributes, any of which may hold sizes.
"""


def op(name: str, **traits: Any) -> Callable[[F], F]:
    """Register the decorated function as the op `name`, with the `traits` that `Op` describes."""
    for trait, implied in _IMPLIED_TRAITS.items():
        if traits.get(trait):
            traits = implied | traits

    def register(function: F) -> F:
        if name in OPS:
            raise ValueError(f"the op {name!r} is defined twice")
        OPS[name] = Op(name, function, **traits)
        return function

    return register


def attributes(node: Node) -> Mapping[str, Any]:
    """A node's attributes, with its op's defaults filled in."""
    return OPS[node.op].defaults | dict(node.attrs)


def named_inputs(node: Node) -> dict[str, str]:
    """The inputs that are present, by the names that the op's function gives them."""
    return {name: value for name, value in zip(OPS[node.op].input_names, node.inputs) if value}


def state_inputs(node: Node) -> dict[str, str]:
    """Those of the `named_inputs` that an optimizer node updates, in the order of its outputs. The weight is the first."""
    return {name: value for name, value in named_inputs(node).items() if name in OPS[node.op].state}


def image_channel_axis(node: Node) -> int:
    """The axis on which the images of a node have their channels: 1 or -1."""
    return 1 if attributes(node)["layout"] == Layout.CHANNELS_FIRST else -1


def node_shapes(node: Node, shape_of: Callable[[str], Dims]) -> NodeShapes:
    """What an axis map takes, for a node that has sizes in place of its `Ref`s."""
    inputs, outputs = ([shape_of(name) if name else () for name in side] for side in (node.inputs, node.outputs))
    return NodeShapes(attributes(node), inputs, outputs)


def mapped_axes(node: Node, shape_of: Callable[[str], Dims]) -> list[MappedAxis]:
    """What such a node does with the axes of its inputs."""
    return list(OPS[node.op].axes.follow(node_shapes(node, shape_of)))


def declared_types(
    node: Node, dtypes: Sequence[np.dtype | None], ranks: Sequence[int | None]
) -> list[tuple[np.dtype | None, int | None]]:
    """The dtype and rank of each output, from those of the inputs and without a trace. None stands for unknown."""
    definition, attrs = OPS[node.op], attributes(node)
    try:
        rank = definition.axes.rank(NodeRanks(attrs, ranks))
    except UndecidedError:
        rank = None
    declared = definition.dtypes(attrs) if callable(definition.dtypes) else definition.dtypes
    found = []
    for index in range(len(node.outputs)):
        dtype = declared[min(index, len(declared) - 1)] if attrs.get("dtype") is None else attrs["dtype"]
        if isinstance(dtype, int):
            dtype = dtypes[dtype] if dtype < len(dtypes) else None
        is_statistic = definition.image_outputs and index not in definition.image_outputs
        found.append((None if dtype is None else narrow_dtype(dtype), None if is_statistic else rank))
    return found


def is_stochastic(node: Node) -> bool:
    """Whether a node may give other results in each run. A Dropout of the rate 0 does not."""
    return node.op in OPS and OPS[node.op].stochastic and bool(node.attrs.get("rate", 1))


def inputs_read(node: Node) -> tuple[str, ...]:
    """The leading inputs, whose contents a node reads. Of the others it reads only the types."""
    definition = OPS[node.op]
    if definition.shape_only:
        return ()
    return node.inputs[: min(definition.type_only, default=None)]


def value_inputs(node: Node) -> tuple[str, ...]:
    """The inputs whose elements reach a node's result: not its indices, conditions, bounds or scales."""
    positions = OPS[node.op].value_inputs
    return tuple(filter(None, map(node.input, positions) if positions else inputs_read(node)))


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
