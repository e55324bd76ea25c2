"""What a transfer model keeps of the model that it is built on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mstrain.formats.cutting import require_computed
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Graph, TensorSpec, validate
from mstrain.passes.rebatch import for_any_batch


class Joined(NamedTuple):
    """A transfer model.

    Attributes:
        head: The names of the head's stored tensors and values.
    """

    file: ModelFile
    head: frozenset[str]


def cut_backbone(backbone: ModelFile, features: Sequence[str] | None) -> Graph:
    graph = backbone.graph
    if features is not None:
        require_computed("features", features, graph)
    # The inputs stay, so that the new model takes the data that the old one took.
    return for_any_batch(graph.replace(outputs=tuple(features or graph.outputs)).pruned())


def derived_file(
    backbone: ModelFile, moved: Mapping[str, str], graph: Graph, outputs: Sequence[TensorSpec]
) -> ModelFile:
    """A file for `graph` that inherits the backbone's metadata and roles. `moved` renames the backbone's tensors."""
    return ModelFile(
        validate(graph.pruned()),
        tuple(outputs),
        # The backbone's class names do not describe the new head's outputs.
        metadata={key: value for key, value in backbone.metadata.items() if key not in ("classes", "mask")},
        aliases={moved.get(name, name): alias for name, alias in backbone.aliases.items()},
        roles={moved.get(name, name): role for name, role in backbone.roles.items()},
        split_from={moved.get(copy, copy): moved.get(name, name) for copy, name in backbone.split_from.items()},
        keeps_layers=backbone.keeps_layers,
        size_limits=backbone.size_limits,
        vocabulary=backbone.vocabulary,
        source=backbone.source,
    )
