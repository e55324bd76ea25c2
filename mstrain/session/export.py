"""Getting a trained model out."""

import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mstrain import checks, formats
from mstrain.errors import ModelError, refuse
from mstrain.files import PathLike
from mstrain.formats.model_file import ModelFile, StoredTraining
from mstrain.graph import Graph, TensorSpec, TensorType
from mstrain.passes.forward_only import forward_only
from mstrain.passes.quantize import quantize
from mstrain.passes.specialize import example_shapes, specialize
from mstrain.passes.trials import TRIAL_SIZES, trials
from mstrain.session.network.adaptation import Adaptation
from mstrain.session.network.core import Network
from mstrain.session.objectives.losses import CustomLoss
from mstrain.session.optimizers.base import OptaxOptimizer
from mstrain.session.programs.lowering import Goal, forward_and_backward
from mstrain.session.step_builder import StepBuilder
from mstrain.session.training.train_session import TrainSession


@dataclass(frozen=True)
class ExportReport:
    """What `export` wrote.

    Attributes:
        size: The file's bytes.
        weight_error: The largest change that quantisation made to any weight's element.
        notes: How the file's interface differs from the model's.
    """

    path: str
    size: int
    weight_error: float
    notes: tuple[str, ...]

    def __str__(self) -> str:
        error = f", largest weight error {self.weight_error:.3g}" if self.weight_error else ""
        return "\n".join([f"{self.path}: {checks.size_text(self.size)}{error}", *self.notes])


def snapshot(network: Network, adaptation: Adaptation | None, metadata: Mapping[str, Any]) -> ModelFile:
    """The model with copies of its current weights, and its adapters merged."""
    graph = network.with_values(network.store.describe(adaptation.base) if adaptation else network.graph)
    if adaptation:
        graph = graph.replace(tensors={**graph.tensors, **adaptation.merged_weights(network)})
    checks.instance("metadata", metadata, dict, "a dict")
    try:
        plain = json.loads(json.dumps(metadata, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise type(error)(f"metadata: expected JSON values. {error}") from error
    parameters = network.file.parameters.union(network.weights).intersection(graph.tensors)
    return dataclasses.replace(network.file, graph=graph, training=None, metadata=plain, parameters=parameters)


def stored_training(network: Network) -> StoredTraining | None:
    """The file's own step, with current values."""
    training = network.file.training
    return training and StoredTraining(
        network.with_values(training.step), training.labels, network.with_values(training.loss)
    )


def for_training(model: ModelFile, session: TrainSession, stored_head: ModelFile | None) -> ModelFile:
    """`model` with its training step; or, for a stored head that trains as stored, that head alone."""
    if not session.setup.stored:
        return dataclasses.replace(model, training=_compiled_training(session))
    _require_expressible(session)
    if not stored_head or not stored_head.training:
        return dataclasses.replace(model, training=stored_training(session.network))
    store = session.network.store
    graph, step = (
        session.network.with_values(store.describe(part)) for part in (stored_head.graph, stored_head.training.step)
    )
    training = dataclasses.replace(stored_head.training, step=step)
    return dataclasses.replace(stored_head, graph=graph, training=training, metadata=model.metadata)


def _require_expressible(session: TrainSession) -> None:
    setup = session.setup
    reasons = {
        "an optax transformation has no counterpart there; use a named optimizer": isinstance(
            setup.optimizer, OptaxOptimizer
        ),
        "it cannot hold a learning rate schedule; set a constant model.learning_rate": session.optimizer.schedule
        is not None,
        "it computes in float32, and cannot hold another `precision`": setup.precision != "float32",
        "it cannot hold `accumulate`": setup.accumulate > 1,
        "it cannot hold a loss that is a function; use a named loss": isinstance(setup.objective, CustomLoss),
        "it has the batch size and label form last trained with, so train first": not (
            session.last_step or setup.stored
        ),
    }
    refuse(
        "the model cannot be written as a .ms training graph", (reason for reason, holds in reasons.items() if holds)
    )


def _compiled_training(session: TrainSession) -> StoredTraining:
    """The step of a compiled model, for the batches that it was last trained on."""
    _require_expressible(session)
    setup, network = session.setup, session.network
    last: Any = session.last_step
    recipe = session.recipes.for_batch(Goal.TRAIN, last.types._replace(weights=()), with_predictions=True)
    source = recipe.graph
    predictions = source.outputs[recipe.reported :]
    recipe = dataclasses.replace(
        recipe, graph=source.replace(outputs=(source.outputs[0], *predictions)), perms={}, frozen=frozenset()
    )
    graph, gradients = forward_and_backward(recipe)
    builder = StepBuilder(graph)
    updates = {**graph.updates, **setup.optimizer.update(builder, gradients, {})}
    step = network.with_values(builder.finish_step(graph.outputs[: 1 + len(predictions)], updates))
    labels = session.recipes.label_names(last.types)
    return StoredTraining(step, labels, _loss_part(step, labels))


def _loss_part(step: Graph, labels: Sequence[str]) -> Graph:
    given = (*step.outputs[1:], *labels)
    nodes = tuple(node for node in step.nodes if not set(given).intersection(node.outputs))
    specs = tuple(TensorSpec(name, *step.types[name]) for name in given)
    return step.replace(nodes=nodes, inputs=specs, outputs=step.outputs[:1], updates={}).pruned()


def cut(model: ModelFile, outputs: Sequence[str]) -> ModelFile:
    """The part of the model that computes the named tensors."""
    if not outputs:
        raise ValueError("outputs: expected at least one name, got none")
    for name in outputs:
        if name not in model.graph.producers:
            raise ValueError(
                f"outputs: the model computes no tensor {name!r}.{checks.suggestion(name, model.graph.producers)}"
            )
    graph = model.graph.cut(outputs)
    declared = {spec.name: spec for spec in model.outputs}
    return dataclasses.replace(
        model, graph=graph, outputs=tuple(declared.get(name) or _describe(graph, name) for name in outputs)
    )


def _describe(graph: Graph, name: str) -> TensorSpec:
    """A value's type, with the axes that follow a dynamic input left open."""

    def at(batch: int, size: int) -> tuple[int, TensorType]:
        return size, specialize(graph, example_shapes(graph, batch, size)).types[name]

    size, first = next(trials(functools.partial(at, 2)))
    _, second = next(trials(functools.partial(at, 3), sorted(TRIAL_SIZES, key=size.__eq__)))
    return TensorSpec(
        name, tuple(a if a == b else None for a, b in zip(first.shape, second.shape)), np.dtype(first.dtype)
    )


def write(model: ModelFile, path: PathLike, kind: str | None) -> ExportReport:
    """Write `model`, with its weights quantised to `kind` if one is given."""
    error, model = 0.0, dataclasses.replace(model, graph=forward_only(model.graph))
    if kind:
        graph, error = quantize(model.graph, kind, sorted(model.parameters.intersection(model.graph.tensors)))
        model = dataclasses.replace(model, graph=graph)
    elif formats.format_of(path) == "ms":
        # Not every release of Lite loads quantised weights, so a file has them only on request.
        tensors = {name: np.asarray(tensor) for name, tensor in model.graph.tensors.items()}
        model = dataclasses.replace(model, graph=model.graph.replace(tensors=tensors))
    try:
        notes = formats.write(model, path)
    except ModelError as refusal:
        raise ModelError(f"{os.fspath(path)} was not written: {refusal}") from refusal
    for note in notes:
        warnings.warn(f"{os.fspath(path)}: {note}", stacklevel=3)
    return ExportReport(os.fspath(path), os.path.getsize(path), error, tuple(notes))
