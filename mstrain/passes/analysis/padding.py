"""Finding the inputs that tell a model where its padding is, and the values by which they do."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Builder, Graph, TensorSpec, narrow_dtype
from mstrain.ops import evaluate
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.masks import TokenMask, all_masks, inputs_of
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.analysis.sizes import typed_example


class PaddingCode(NamedTuple):
    """How an input marks padding.

    Attributes:
        real: A mask's value at a real position. None for an input that holds data, as ids with a pad id do.
        padded: Its value at padding.
        counts: It holds each example's length instead.
    """

    real: float | None
    padded: float = 0
    counts: bool = False

    @property
    def holds_data(self) -> bool:
        return self.real is None and not self.counts


_FLAGS = (PaddingCode(1, 0), PaddingCode(0, 1))
_BIAS = PaddingCode(0, -1e4)


def padding_codes(context: GraphContext, id_inputs: list[str]) -> dict[str, PaddingCode]:
    """By input. A code counts only if the graph's own mask, computed from a half padded example, bears it out."""
    codes: dict[str, PaddingCode] = {}
    specs, tried = {spec.name: spec for spec in context.graph.inputs}, set()
    for mask in all_masks(context):
        if mask.value in tried:
            continue
        tried.add(mask.value)
        sources = inputs_of(context, mask.value)
        if len(sources) != 1 or sources <= codes.keys():
            continue
        (name,) = sources
        with contextlib.suppress(ModelError):
            probe = _mask_graph(context, mask)
            holds_data = name in id_inputs or _holds_features(context, specs[name])
            for code in _pad_values(context, name) if holds_data else _mask_codes(specs[name]):
                if _marks_padding(probe, specs[name], code):
                    codes[name] = code
                    break
    return codes


def _holds_features(context: GraphContext, spec: TensorSpec) -> bool:
    """Whether a float input meets a weight before it meets another input, which a mask does not."""
    graph = context.graph
    others = dependents(graph, [name for name in graph.input_names if name != spec.name])
    alone = set(dependents(graph, [spec.name])).difference(others)
    return spec.dtype.kind == "f" and not alone.isdisjoint(context.learnt)


def _mask_codes(spec: TensorSpec) -> tuple[PaddingCode, ...]:
    if len(spec.shape) == 1:
        return (PaddingCode(None, counts=True),) if spec.dtype.kind in "iu" else ()
    return (*_FLAGS, _BIAS) if spec.dtype.kind == "f" else _FLAGS


def _pad_values(context: GraphContext, name: str) -> Iterator[PaddingCode]:
    """The numbers that the input is compared with."""
    derived = dependents(context.graph, [name])
    for node in context.graph.nodes:
        if node.op in ("Equal", "NotEqual") and any(value in derived for value in node.inputs):
            numbers = map(context.number, node.inputs)
            yield from (PaddingCode(None, number) for number in numbers if number is not None)


def _mask_graph(context: GraphContext, mask: TokenMask) -> Graph:
    """The nodes that give the mask's (examples, tokens) flags, at some size."""
    builder = Builder.extending(context.graph)
    flags = mask.add_to(builder, context)
    return typed_example(builder.graph(context.graph.inputs, [flags]).pruned())


def _marks_padding(probe: Graph, declared: TensorSpec, code: PaddingCode) -> bool:
    shape, dtype = probe.types[declared.name].shape, narrow_dtype(declared.dtype)
    if code.counts:
        values = np.full(shape, max(1, probe.types[probe.outputs[0]].shape[1] // 2), dtype)
    else:
        values = np.full(shape, code.padded, dtype)
        dynamic = [axis for axis, size in enumerate(declared.shape) if axis and not isinstance(size, int)]
        first_half = tuple(slice(-(-size // 2) if axis in dynamic else None) for axis, size in enumerate(shape))
        values[first_half] = code.padded + 1 if code.real is None else code.real
    part = probe.cut(probe.outputs)
    if part.input_names != (declared.name,):
        return False
    flags = np.asarray(evaluate(part, [values])[0])
    return bool(flags[0, 0] and not flags[0, -1])
