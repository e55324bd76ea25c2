"""What must be the same for a checkpoint to belong to a run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from mstrain.data.batches import Indexed
from mstrain.session.fitting.loop import Fit
from mstrain.session.optimizers.transformation import OptaxOptimizer
from mstrain.session.training.optimizer_state import OptimizerState

_CODE = "optimizer's code"
_SAMPLES = 32
_RATE_TOLERANCE = 1e-6  # of the largest rate, as other processors round differently


def identity_of(fit: Fit) -> dict[str, Any]:
    """The model, and the arguments of `compile` and `fit`, as plain values."""
    session = fit.session
    network, setup, batches = session.network, session.setup, fit.batches
    variables = (*network.weights, *network.statistics)
    frozen = xxhash.xxh3_64()
    for name in sorted(set(variables) - session.recipes.changing):
        frozen.update(network.store.read(name).data)
    rate = setup.learning_rate
    optax = setup.optimizer if isinstance(setup.optimizer, OptaxOptimizer) else None
    indexed = batches if isinstance(batches, Indexed) else None
    return {
        "weights": {name: list(network.store.shape(name)) for name in variables},
        "activations": sorted({str(node.attrs["kind"]) for node in network.graph.nodes if node.op == "Activation"}),
        "dropout rates": [float(node.attrs["rate"]) for node in network.graph.nodes if node.op == "Dropout"],
        "frozen weights": frozen.hexdigest(),
        "trainable": sorted(setup.trainable),
        "lora alpha": session.adaptation and float(session.adaptation.lora.alpha),
        "optimizer": setup.optimizer.label,
        "optimizer state": sorted(session.optimizer.names),
        "optimizer's first update": optax and f"{optax.first_update():.4g}",
        _CODE: optax and optax.code_digest(),
        "learning_rate": f"a schedule from {float(rate(0)):.5g}" if callable(rate) else rate,
        "loss": setup.objective.label,
        "metrics": [meter.name for meter in session.meters],
        "freeze_batch_norm": setup.freeze_batch_norm,
        "accumulate": setup.accumulate,
        "precision": setup.precision,
        "seed": session.progress.seed,
        "class_weight": None if fit.class_weight is None else _listed(fit.class_weight),
        "validation": fit.validation is not None,
        "examples": indexed and indexed.count,
        "batch_size": indexed and indexed.batch_size,
        "shuffle": indexed and indexed.shuffle,
        "the loader": json.loads(json.dumps(indexed.dataset.metadata)) if indexed else {},
        "sample_weight": indexed is not None and indexed.sample_weight is not None,
    }


def _listed(class_weight: Any) -> list[Any]:
    pairs = class_weight.items() if isinstance(class_weight, Mapping) else enumerate(np.asarray(class_weight))
    return sorted([int(label), float(weight)] for label, weight in pairs)


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    """A line for each way in which two identities differ."""
    for key, theirs in saved.items():
        if theirs == (ours := current[key]):
            continue
        if key == _CODE:
            # Other releases of the libraries trace the same transformation to other code.
            if theirs and ours and theirs.keys() == ours.keys():
                yield "optimizer: the optax transformation has other settings, or another schedule"
        elif key == "frozen weights":
            yield "frozen weights: their values differ"
        elif key == "weights":
            name = next(name for name in (*theirs, *ours) if theirs.get(name) != ours.get(name))
            yield f"{key}: {name!r} has shape {theirs.get(name, 'none')} there and {ours.get(name, 'none')} here"
        elif key == "the loader":
            for name in dict.fromkeys((*theirs, *ours)):
                if theirs.get(name) != ours.get(name):
                    yield f"{key}'s {name}: {theirs.get(name)!s:.200} there, {ours.get(name)!s:.200} here"
        elif key in ("trainable", "optimizer state"):
            yield f"{key}: only one of the two has {sorted(set(theirs) ^ set(ours))[:5]}"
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
