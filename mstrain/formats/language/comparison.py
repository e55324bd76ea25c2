"""Whether a model is still the network that a configuration describes, as a format without a graph needs."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.language.decoder import DecoderConfig, decoder_file
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Node, Ref
from mstrain.ops import attributes
from mstrain.passes.forward_only import forward_only


def require_same_network(model: ModelFile, rebuilt: ModelFile, renamed: Mapping[str, str] | None = None) -> None:
    """`renamed` has the names in `rebuilt` of those weights that the model knows by others."""
    for ours, theirs in itertools.zip_longest(_steps(model, renamed or {}), _steps(rebuilt, {})):
        if ours is None or theirs is None or not _agree(ours, theirs):
            raise ModelError(f"it differs at {(ours or theirs).node}")


def with_norm_offset(model: ModelFile, offset: float) -> ModelFile:
    """The same decoder, for a format that adds `offset` to the weights of its norms: Gemma's lack a 1 in Transformers.

    Raises:
        ModelError: If the model is no longer the decoder that its `architecture` describes.
    """
    config, weights = model.architecture, {name: model.graph.tensors[name] for name in model.weights}
    assert isinstance(config, DecoderConfig)
    try:
        require_same_network(model, decoder_file(config, weights))
    except ModelError as error:
        raise ModelError(f"the format holds no graph, and the model is no longer a plain decoder: {error}") from error
    if not (shift := np.float32(config.norm_offset - offset)):
        return model
    weights |= {name: np.asarray(weights[name]) + shift for name in weights if name.endswith("norm.weight")}
    shifted = decoder_file(replace(config, norm_offset=offset), weights)
    return replace(model, graph=shifted.graph, roles=shifted.roles, architecture=shifted.architecture)


class _Computation(NamedTuple):
    """A node, with each operand as a weight's name, a constant, or the place of its producer."""

    node: Node
    operands: list[Any]


def _steps(model: ModelFile, renamed: Mapping[str, str]) -> Iterator[_Computation]:
    graph = forward_only(model.graph).pruned()
    known: dict[str, Any] = {name: renamed.get(name, name) for name in (*model.weights, *graph.input_names)}
    for place, node in enumerate(graph.nodes):
        yield _Computation(
            node, [known[name] if name in known else np.asarray(graph.tensors[name]) for name in node.reads]
        )
        known |= dict.fromkeys(node.outputs, place)


def _agree(ours: _Computation, theirs: _Computation) -> bool:
    def same(first: Any, second: Any) -> bool:
        if isinstance(first, float | np.ndarray) and isinstance(second, float | np.ndarray):
            return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=1e-6, atol=0)
        return type(first) is type(second) is Ref or np.array_equal(first, second)

    if ours.node.op != theirs.node.op or len(ours.operands) != len(theirs.operands):
        return False
    attrs, other_attrs = attributes(ours.node), attributes(theirs.node)
    return all(map(same, ours.operands, theirs.operands)) and all(
        same(attrs[key], other_attrs.get(key)) for key in attrs
    )
