"""What must be the same for a checkpoint to belong to a run."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mstrain.data import digests
from mstrain.data.batches import Batches, Indexed, Stream
from mstrain.data.dataset import Dataset
from mstrain.data.ragged import Ragged
from mstrain.session.fitting.loop import Fit
from mstrain.session.fitting.objective_data import objective_digests
from mstrain.session.network.core import Network
from mstrain.session.objectives.label_forms import is_by_output
from mstrain.session.optimizers.transformation import OptaxOptimizer
from mstrain.session.store import Store
from mstrain.session.training.optimizer_state import OptimizerState

FROZEN = "frozen tensors"

_CODE = "optimizer's code"
_OBJECTIVE = "objective's code"
_DATA = {
    "called models": "the weights of a model that the objective calls differ",
    "training data": "the examples, their labels or their order differ",
    "validation data": "the examples or their labels differ",
    "sample weights": "their values differ",
}
_SAMPLES = 32
_RATE_TOLERANCE = 1e-6  # of the largest rate, as other processors round differently


def identity_of(fit: Fit) -> dict[str, Any]:
    """The model, the data, and the arguments of `compile` and `fit`, as plain values."""
    session = fit.session
    network, setup, batches = session.network, session.setup, fit.batches
    variables = (*network.weights, *network.statistics)
    rate = setup.learning_rate
    optax = setup.optimizer if isinstance(setup.optimizer, OptaxOptimizer) else None
    indexed = batches if isinstance(batches, Indexed) else None
    code, called = objective_digests(session, batches)
    return {
        "weights": {name: list(network.store.shape(name)) for name in variables},
        "activations": sorted({str(node.attrs["kind"]) for node in network.graph.nodes if node.op == "Activation"}),
        "dropout rates": [float(node.attrs["rate"]) for node in network.graph.nodes if node.op == "Dropout"],
        FROZEN: _frozen_digests(network, set(variables) - session.specs.changing),
        "trainable": sorted(setup.trainable),
        "lora alpha": session.network.adaptation and float(session.network.adaptation.lora.alpha),
        "optimizer": setup.optimizer.label,
        "optimizer state": sorted(session.optimizer.names),
        "optimizer's first update": optax and f"{optax.first_update():.4g}",
        _CODE: optax and optax.code_digest(),
        "learning_rate": f"a schedule from {float(rate(0)):.5g}" if callable(rate) else rate,
        "loss": setup.objective.label,
        _OBJECTIVE: code,
        "called models": called,
        "metrics": [meter.name for meter in session.meters],
        "freeze_batch_norm": setup.freeze_batch_norm,
        "accumulate": setup.accumulate,
        "carry": {link.input: link.output for link in setup.carry},
        "precision": setup.precision,
        "seed": session.progress.seed,
        "class_weight": None if fit.class_weight is None else _listed(fit.class_weight),
        "validation": fit.validation is not None,
        "examples": indexed and indexed.count,
        "batch_size": indexed and indexed.batch_size,
        "shuffle": indexed and indexed.shuffle,
        "the loader": json.loads(json.dumps(indexed.dataset.metadata)) if indexed else {},
        "sample_weight": indexed is not None and indexed.sample_weight is not None,
        "training data": _data_digest(batches),
        "validation data": _data_digest(fit.validation),
        "sample weights": _sample_weights_digest(batches, fit.validation),
    }


def variables_digest(store: Store, names: Iterable[str]) -> str:
    """A digest of the variables' values in the source's layouts. They are read one at a time."""
    return digests.of_arrays(store.read(name) for name in sorted(names))


def _frozen_digests(network: Network, frozen: Iterable[str]) -> dict[str, str]:
    """By name, for the frozen variables and for the constant tables, such as filter banks, that no checkpoint stores."""
    graph = network.graph
    tables = {
        name: digests.of_arrays([np.asarray(tensor)])
        for name, tensor in graph.tensors.items()
        if name not in graph.variables and tensor.dtype.kind == "f" and tensor.size > 1
    }
    return tables | {name: variables_digest(network.store, [name]) for name in sorted(frozen)}


def _data_digest(batches: Batches | None) -> str | None:
    """None for a stream that cannot be read without running it."""
    if isinstance(batches, Indexed):
        return batches.dataset.digest() or _sampled_digest(batches.dataset)
    if isinstance(batches, Stream) and isinstance(batches.source, list | tuple):
        return _digest_of(batches.source)
    return None


def _sampled_digest(dataset: Dataset) -> str | None:
    """For a data set that gives no digest: that of a few examples, unless they come out otherwise each time."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES).round().astype(np.int64))
    first, second = (_digest_of([dataset.take(row) for row in indices[:, None]]) for _ in range(2))
    return first if first == second else None


def _sample_weights_digest(*sides: Batches | None) -> str | None:
    return _digest_of([batches.sample_weight for batches in sides if isinstance(batches, Indexed)])


def _digest_of(nested: Any) -> str | None:
    arrays = [leaf if isinstance(leaf, Ragged) else np.asarray(leaf) for leaf in jax.tree.leaves(nested)]
    return digests.of_arrays(arrays) if arrays and not any(array.dtype.hasobject for array in arrays) else None


def _listed(class_weight: Any) -> list[Any]:
    if is_by_output(class_weight):
        return [[name, _listed(weights)] for name, weights in sorted(class_weight.items()) if weights is not None]
    pairs = class_weight.items() if isinstance(class_weight, Mapping) else enumerate(np.asarray(class_weight))
    return sorted([int(label), float(weight)] for label, weight in pairs)


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    """A line for each way in which two identities differ."""
    for key, theirs in saved.items():
        if theirs == (ours := current.get(key)):
            continue
        if key == _CODE:
            # Other releases of the libraries trace the same transformation to other code.
            if theirs and ours and theirs.keys() == ours.keys():
                yield "optimizer: the optax transformation has other settings, or another schedule"
        elif key == _OBJECTIVE:
            if theirs and ours and theirs.keys() == ours.keys():
                yield "loss: the objective's code or constants differ"
        elif key in _DATA:
            if theirs and ours:
                yield f"{key}: {_DATA[key]}"
        elif key == "frozen weights":
            yield "frozen weights: their values differ"
        elif key == FROZEN:
            if names := [name for name, digest in theirs.items() if current[key].get(name, digest) != digest]:
                yield f"frozen weights: their values differ, as in {', '.join(map(repr, names[:3]))}"
        elif key == "weights":
            shapes = current[key]
            name = next(name for name in (*theirs, *shapes) if theirs.get(name) != shapes.get(name))
            yield f"{key}: {name!r} has shape {theirs.get(name, 'none')} there and {shapes.get(name, 'none')} here"
        elif key == "the loader":
            for name in dict.fromkeys((*theirs, *current[key])):
                if theirs.get(name) != current[key].get(name):
                    yield f"{key}'s {name}: {theirs.get(name)!s:.200} there, {current[key].get(name)!s:.200} here"
        elif key in ("trainable", "optimizer state"):
            yield f"{key}: only one of the two has {sorted(set(theirs) ^ set(current[key]))[:5]}"
        else:
            yield f"{key}: {theirs!r} there, {ours!r} here"


def past_rates(optimizer: OptimizerState) -> list[tuple[int, float]]:
    """A schedule's rates at some of the updates so far: spread evenly, and closer together early on, for a warm-up."""
    if not optimizer.schedule:
        return []
    last = optimizer.updates
    counts = np.union1d(np.linspace(0, last, _SAMPLES).round(), np.geomspace(1, last + 1, _SAMPLES).round() - 1)
    return [(count, float(optimizer.schedule(count))) for count in map(int, counts)]


def schedule_differences(saved: Sequence[tuple[int, float]], optimizer: OptimizerState) -> Iterator[str]:
    """A line if the optimizer's schedule would not have given these `past_rates`. Later rates are free to differ."""
    tolerance = _RATE_TOLERANCE * max((rate for _, rate in saved), default=0.0)
    for count, theirs in saved:
        if not optimizer.schedule:
            yield "learning_rate: a schedule there, none here. Set model.learning_rate to it before fit."
            return
        if abs(theirs - (ours := float(optimizer.schedule(count)))) > tolerance:
            yield f"learning_rate: at update {count}, the schedule gives {theirs:.6g} there and {ours:.6g} here"
            return
