"""Decoders whose files take and give the keys and values of earlier tokens, as Optimum's and onnxruntime-genai's do.

Training needs none of those. So such a model gets the interface of any other decoder, and keeps the means to go back.
"""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.language.layers import ATTENTION_MASK, FLOAT, INPUT_IDS, POSITION_IDS
from mstrain.formats.model_file import CacheInterface, ModelFile
from mstrain.graph import Builder, Graph, Node, Ref, TensorSpec
from mstrain.graph.validation import in_running_order
from mstrain.ops import OPS, attributes
from mstrain.passes.analysis.roles import Role, TensorRole
from mstrain.passes.analysis.sizes import Sizes, infer_sizes
from mstrain.passes.attention import add_rotation

_PAST = re.compile(r"past_key_values\.(\d+\.(?:key|value))")


def present_of(name: str) -> str | None:
    """The output that follows an input of the cache, or None for any other input."""
    return f"present.{found[1]}" if (found := _PAST.fullmatch(name)) else None


def without_cache(file: ModelFile) -> ModelFile:
    """The model over ids and a mask alone, if it is such a decoder. Each text then starts from an empty cache."""
    graph, specs = file.graph, {spec.name: spec for spec in file.graph.inputs}
    pasts = {name: spec for name, spec in specs.items() if present_of(name)}
    presents = set(map(present_of, pasts))
    outputs = tuple(spec for spec in file.outputs if spec.name not in presents)
    is_decoder = INPUT_IDS in specs and specs.keys() - pasts.keys() <= {INPUT_IDS, ATTENTION_MASK, POSITION_IDS}
    if not (pasts and outputs and is_decoder and len(specs[INPUT_IDS].shape) == 2):
        return file
    builder = _Uncaching(graph, pasts)
    if not builder.is_possible():
        return file
    builder.add_all()
    inputs = [
        specs[name]._replace(shape=specs[INPUT_IDS].shape) for name in (INPUT_IDS, ATTENTION_MASK) if name in specs
    ]
    plain = builder.graph(inputs, [spec.name for spec in outputs]).pruned()
    kept, constant = set(plain.nodes), TensorRole(Role.CONSTANT, "stands for the cache, or holds angles")
    rest = graph.replace(
        nodes=tuple(node for node in graph.nodes if node not in kept),
        tensors={name: np.array(tensor) for name, tensor in graph.tensors.items() if name not in plain.tensors},
    )
    fixed = (name for name in builder.constants if name in plain.tensors and plain.tensors[name].dtype.kind == "f")
    lengths = _table_lengths(plain)
    return dataclasses.replace(
        file,
        graph=plain,
        outputs=outputs,
        roles={**file.roles, **dict.fromkeys(fixed, constant)},
        size_limits={str(specs[INPUT_IDS].shape[1]): min(lengths)} if lengths else {},
        cache=CacheInterface(rest, tuple(spec for spec in file.outputs if spec.name in presents)),
    )


def _table_lengths(graph: Graph) -> list[int]:
    """The rows of each table that is looked up by position."""
    positions = graph.descendants([POSITION_IDS], lambda node: node.inputs[:1] if OPS[node.op].copies else ())
    lookups = (node for node in graph.nodes if node.op == "Gather" and not node.attrs.get("axis"))
    tables = (node.inputs[0] for node in lookups if node.inputs[1] in positions)
    return [graph.tensors[name].shape[0] for name in tables if name in graph.tensors and graph.tensors[name].ndim]


def with_cache(file: ModelFile) -> ModelFile:
    """The model with the interface of its file again, unless it has none or is only a part of what that held."""
    if (
        not file.cache
        or file.graph.input_names[0] != INPUT_IDS
        or set(file.graph.outputs) - set(file.cache.rest.outputs)
    ):
        return file
    graph, (rest, presents) = file.graph, file.cache
    replaced = {*rest.input_names, *rest.producers}
    nodes = [*(node for node in graph.nodes if replaced.isdisjoint(node.outputs)), *rest.nodes]
    outputs = (*file.outputs, *presents)
    whole = graph.replace(
        nodes=tuple(in_running_order(nodes)),
        inputs=rest.inputs,
        outputs=tuple(spec.name for spec in outputs),
        tensors={**rest.tensors, **graph.tensors},
    ).pruned()
    if whole.ancestors(whole.outputs) - {*whole.input_names, *whole.tensors, *whole.producers}:
        return file
    return dataclasses.replace(file, graph=whole, outputs=outputs, cache=None)


class _Uncaching(Builder):
    """Computes the inputs that users no longer give, and gives the layers the forms that need no past.

    Attributes:
        tables: The cosines and sines that are looked up by position.
    """

    def __init__(self, graph: Graph, pasts: Mapping[str, TensorSpec]) -> None:
        super().__init__([*graph.input_names, *graph.tensors, *graph.producers, POSITION_IDS])
        self.tensors.update(graph.tensors)
        self.tables: set[str] = set()
        self._graph, self._pasts = graph, pasts
        self._layers = {node for node in graph.nodes if node.op == "GroupQueryAttention"}
        self._mask = ATTENTION_MASK if ATTENTION_MASK in graph.input_names else ""
        self._angles: dict[str, str] = {}

    @property
    def constants(self) -> set[str]:
        return self.tables | (self.tensors.keys() - self._graph.tensors.keys())

    def is_possible(self) -> bool:
        """Whether each past grows with the text, and has a known size otherwise. An export for one length has neither."""
        if POSITION_IDS in self._graph.producers or not all(len(spec.shape) == 4 for spec in self._pasts.values()):
            return False
        if self._layers:
            return all(self._layers.issuperset(self._graph.readers(name)) for name in self._pasts)
        return all([isinstance(n, int) for n in spec.shape[1:]] == [True, False, True] for spec in self._pasts.values())

    def add_all(self) -> None:
        shape = self.add("Shape", INPUT_IDS)
        examples, length = (self.add("Gather", shape, self.constant(np.int32(axis))) for axis in (0, 1))
        if self._layers:
            self._add_fused_layers(shape, length)
        else:
            self._add_spelt_layers(shape, examples, length)

    def _add_spelt_layers(self, shape: str, examples: str, length: str) -> None:
        positions = self.add("Expand", self.add("Range", start=0, limit=Ref(length), delta=1), shape=Ref(shape))
        if self._mask:
            # Padding on the left does not count.
            counts = self.add("Greater", self._mask, self.constant(np.int32(0)))
            first = self.add("ArgMax", self.add("Cast", counts, dtype=np.dtype(np.int32)), axis=1, keepdims=True)
            positions = self.add("Maximum", self.add("Sub", positions, first), self.constant(np.int32(0)))
        self.add("Identity", positions, output=POSITION_IDS)
        rows = self.add("Reshape", examples, shape=(1,))
        for name, spec in self._pasts.items():
            sizes = self.add("Concat", rows, self.constant(np.array([spec.shape[1], 0, spec.shape[3]])), axis=0)
            self.add("Expand", self.constant(np.zeros((), FLOAT)), output=name, shape=Ref(sizes))
        for node in self._graph.nodes:
            if node.op == "Concat" and len(node.inputs) == 2 and node.inputs[0] in self._pasts:
                node = Node("Identity", node.inputs[1:], node.outputs, name=node.name)
            self.append(node)

    def _add_fused_layers(self, shape: str, length: str) -> None:
        """As in our own decoders, positions are one vector for all examples: rotations depend on distances alone."""
        self.add("Range", output=POSITION_IDS, start=0, limit=Ref(length), delta=1)
        rows = {POSITION_IDS: self.add("Expand", POSITION_IDS, shape=Ref(shape))}
        sizes = infer_sizes(self._graph)
        for node in self._graph.nodes:
            if node in self._layers:
                self._add_attention(node, sizes)
            elif POSITION_IDS in node.reads:
                self.tables.update(node.inputs[:1] if node.op == "Gather" else ())
                self.append(node.renamed(rows))
            else:
                self.append(node)

    def _add_attention(self, node: Node, sizes: Sizes) -> None:
        attrs, (query, key, value), tables = attributes(node), node.inputs[:3], node.inputs[6:]
        counts, name = (attrs["heads"], attrs["key_heads"], attrs["key_heads"]), node.name
        features = _width(node, sizes, query) // (counts[0] if key else sum(counts))

        def regrouped(x: str, *shape: int, output: str = "") -> str:
            return self.add("Reshape", x, output=output, name=name, shape=(0, 0, *shape), copy_zeros=True)

        widths = tuple(count * features for count in counts)
        parts = (query, key, value) if key else self.add_many("Split", 3, query, name=name, axis=2, sizes=widths)
        by_head = [regrouped(part, count, features) for part, count in zip(parts, counts)]
        if tables:
            angles, pairs = list(map(self._looked_up, tables)), _width(node, sizes, tables[0])
            form = {"pairs": pairs, "interleaved": attrs["interleaved"], "whole": 2 * pairs == features}
            by_head[:2] = [add_rotation(self, part, *angles, **form) for part in by_head[:2]]
        options = {"scale": attrs["scale"] or features**-0.5, "causal": True, "window": attrs["window"]}
        mixed = self.add("Attention", *by_head, *filter(None, [self._mask]), name=name, **options)
        regrouped(mixed, widths[0], output=node.outputs[0])

    def _looked_up(self, table: str) -> str:
        if table not in self._angles:
            self.tables.add(table)
            self._angles[table] = self.add("Unsqueeze", self.add("Gather", table, POSITION_IDS), axes=(1,))
        return self._angles[table]


def _width(node: Node, sizes: Sizes, name: str) -> int:
    width = (sizes[name].dims or (None,))[-1]
    if not isinstance(width, int):
        raise ModelError(f"{node}: expected {name!r} to have a last axis of a fixed size")
    return width
