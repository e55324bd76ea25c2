"""Ops whose operands and result carry elementwise steps (see `mstrain.kernels.steps`)."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mstrain.graph import Node, Quantized
from mstrain.graph.tensors import Encoding
from mstrain.graph.windows import Ints
from mstrain.kernels import Target, current_target
from mstrain.kernels.parts.weights import InputGrid, PackedWeight
from mstrain.kernels.steps import RESULT_COUNTS, Source, Step
from mstrain.kernels.tensor import Tensor
from mstrain.ops.registry import op

COMPUTED_SOURCES: dict[str, Ints] = {}
"""For each such op, the positions of the sources that may have steps."""


def _target() -> Target:
    """The target, for an op that cannot run without one."""
    if (target := current_target()) is None:
        raise ValueError("the graph was fused for the CPU kernels, which are now turned off")
    return target


class QuantizedSource(NamedTuple):
    """An operand that a kernel dequantises as it reads it: the parts of a `Quantized`.

    Attributes:
        input_grid: That of its `PackedWeight`, should it become one.
    """

    parts: tuple[Any, ...]
    encoding: Encoding
    input_grid: InputGrid | None = None

    def map(self, function: Callable[[Any], Any]) -> "QuantizedSource":
        return self._replace(parts=tuple(map(function, self.parts)))


class PackedSource(NamedTuple):
    """An operand that arrives as a `PackedWeight`."""

    tensor: Any
    input_grid: InputGrid | None = None

    def map(self, function: Callable[[Any], Any]) -> "PackedSource":
        return self._replace(tensor=function(self.tensor))


def plain_kernel_op(name: str) -> Callable[[Callable[..., Sequence[Tensor]]], None]:
    """Register `function(target, *inputs, **attrs)` as an op whose nodes are ordinary ones, which no steps can join."""

    def register(function: Callable[..., Sequence[Tensor]]) -> None:
        op(name)(lambda *inputs, **attrs: function(_target(), *inputs, **attrs))

    return register


def kernel_op(name: str, *, computed: Ints = ()) -> Callable[[Callable[..., Sequence[Tensor]]], None]:
    """Register `function(target, *operands, steps=..., **options)`, whose nodes a `KernelCall` writes, as an op.

    The operands at the positions `computed` arrive as a `Source` and the others as arrays or `Quantized`. `steps` are
    given to a function that takes them, and are empty if only its own results are needed. A node that is
    `in_bfloat16` may round the operands of its products.
    """

    def register(function: Callable[..., Sequence[Tensor]]) -> None:
        COMPUTED_SOURCES[name] = computed
        takes_steps = "steps" in inspect.signature(function).parameters

        @op(name)
        def call(
            *inputs: Tensor,
            sources: tuple,
            shapes: tuple,
            steps: tuple,
            result_shapes: tuple,
            options: tuple,
            in_bfloat16: bool = False,
        ) -> list[Tensor]:
            arrays = list(inputs)
            for source, shape in zip(sources, shapes):
                if isinstance(source, Source):  # steps read it through the same buffer
                    arrays[source.tensor] = arrays[source.tensor].reshape(shape)
            operands: list[Any] = []
            for position, (source, shape) in enumerate(zip(sources, shapes)):
                source = source.map(arrays.__getitem__)
                if isinstance(source, QuantizedSource):
                    operands.append(Quantized(*source.parts, encoding=source.encoding))
                elif isinstance(source, PackedSource):
                    operands.append(PackedWeight(source.tensor, shape, source.input_grid))
                elif position in computed:
                    operands.append(Source(source.tensor.reshape(shape), source.steps))
                else:
                    operands.append(source.tensor.reshape(shape))
            bound = {"steps": tuple(step.map(arrays.__getitem__) for step in steps)} if takes_steps else {}
            target = _target().in_bfloat16() if in_bfloat16 else _target()
            results = function(target, *operands, **bound, **dict(options))
            return [result.reshape(shape) for result, shape in zip(results, result_shapes, strict=True)]

    return register


@dataclass(frozen=True)
class KernelCall:
    """A node of a `kernel_op` op, with the names of values as operands.

    Attributes:
        op: The op's name.
        sources: Its operands, each a `Source`. Late rewrites may make its weight a `QuantizedSource` or a `PackedSource`.
        shapes: The shape in which it reads each of them.
        steps: What becomes of its result.
        outputs: The names of the op's own results, then of those of `steps`.
        channels: The size of the last axis of the value that `steps` see.
        options: The op's other arguments, as pairs.
    """

    op: str
    sources: tuple[Any, ...]
    shapes: tuple[Ints, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    channels: int = 0
    options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, node: Node) -> "KernelCall":
        """Read back a node that `node` wrote, without `channels`."""
        attrs, name_of = node.attrs, node.inputs.__getitem__
        sources, steps = (tuple(part.map(name_of) for part in attrs[key]) for key in ("sources", "steps"))
        return cls(node.op, sources, attrs["shapes"], steps, node.outputs, options=attrs["options"])

    @property
    def reads(self) -> tuple[str, ...]:
        names: list[str] = []
        steps: list[Step] = []
        for source in self.sources:
            if isinstance(source, QuantizedSource):
                names += source.parts
            elif isinstance(source, PackedSource):
                names.append(source.tensor)
            else:
                names.append(source.tensor)
                steps += source.steps
        names += (name for step in (*steps, *self.steps) for name in step.operands)
        return tuple(dict.fromkeys(names))

    def results_by_step(self) -> list[tuple[Step, tuple[str, ...]]]:
        """Each step, with the names of its results."""
        names, pairs = list(self.outputs), []
        for step in reversed(self.steps):
            start = len(names) - RESULT_COUNTS.get(step.kind, 0)
            pairs.append((step, tuple(names[start:])))
            del names[start:]
        return pairs[::-1]

    def with_steps(self, pairs: Sequence[tuple[Step, tuple[str, ...]]]) -> "KernelCall":
        """The call with other steps, given as `results_by_step` gives them."""
        own = self.outputs[: len(self.outputs) - sum(RESULT_COUNTS.get(step.kind, 0) for step in self.steps)]
        outputs = (*own, *(name for _, names in pairs for name in names))
        return replace(self, steps=tuple(step for step, _ in pairs), outputs=outputs)

    def node(self, shape_of: Callable[[str], Ints]) -> Node:
        """Write the call as a node, given the shapes that its outputs are to have."""
        inputs = self.reads
        attrs = {
            "sources": tuple(source.map(inputs.index) for source in self.sources),
            "shapes": self.shapes,
            "steps": tuple(step.map(inputs.index) for step in self.steps),
            "result_shapes": tuple(map(shape_of, self.outputs)),
            "options": self.options,
        }
        return Node(self.op, inputs, self.outputs, attrs)
