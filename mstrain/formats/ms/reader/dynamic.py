"""Translating a file that has dynamic dimensions, so that no example size ends up in its graph."""

import contextlib
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.model_file import ModelFile
from mstrain.formats.ms.reader.source import Source
from mstrain.formats.ms.reader.translation import Translation
from mstrain.graph import Graph
from mstrain.passes.analysis.trials import TRIAL_SIZES, trials

_Outline = tuple[tuple[str, str], ...]
"""Each node of a graph, with all that the translation has put into it."""


def at_example_sizes(source: Source) -> list[ModelFile]:
    """The model at two example sizes that give the same graph, or at the only one that it runs at.

    A graph that just one size gives may have taken a coincidence for a fact, such as a length that equals a channel count.

    Raises:
        ModelError: If it runs at no size, or each size gives another graph.
    """
    sizes = TRIAL_SIZES if any(None in spec.shape[1:] for spec in source.inputs) else TRIAL_SIZES[:2]
    # An example that is too small for a pool leaves pads in it that larger ones do not have.
    by_stretch: dict[int, dict[_Outline, list[ModelFile]]] = defaultdict(lambda: defaultdict(list))
    batch = 2

    def attempt(size: int) -> tuple[int, ModelFile]:
        return _translated(source, batch, size)

    try:
        for stretch, model in trials(attempt, sizes):
            alike = by_stretch[stretch][_outline(model.graph, source.tensors)]
            alike.append(model)
            if len(alike) == 2 and not stretch:
                return alike
            batch += 1
    except ModelError:
        # The file may have a batch of 1 baked into its constants.
        with contextlib.suppress(ModelError):
            return [next(trials(lambda size: _translated(source, 1, size), sizes))[1]]
        raise
    by_outline = by_stretch[min(by_stretch)]
    alike = max(by_outline.values(), key=len)
    if len(alike) == 1 and len(by_outline) > 1:
        first, second, *_ = by_outline
        place = next((one[0] for one, other in zip(first, second) if one != other), "the model")
        raise ModelError(f"{place}: it needs a fixed size where the model's inputs leave a dynamic one")
    return alike


def _translated(source: Source, batch: int, size: int) -> tuple[int, ModelFile]:
    translation = Translation(source, batch, size)
    model = translation.model()
    return translation.r.stretch, model


def _outline(graph: Graph, stored: Collection[str]) -> _Outline:
    """The file's own `stored` tensors are the same at every size, and are left out."""
    made = {name: np.asarray(tensor).tobytes() for name, tensor in graph.tensors.items() if name not in stored}
    return tuple(
        (
            str(node),
            repr((node, [made.get(name) for name in node.reads], [_outline(x, stored) for x in node.subgraphs])),
        )
        for node in graph.nodes
    )
