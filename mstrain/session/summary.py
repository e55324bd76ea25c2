"""A model as a table of text."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from mstrain import checks
from mstrain.passes.specialize import example_shapes
from mstrain.session.fitting.feeding import default_batch_size
from mstrain.session.network.core import Network
from mstrain.session.objectives.batch import BatchTypes
from mstrain.session.objectives.label_forms import without_axis
from mstrain.session.objectives.losses import CustomLoss
from mstrain.session.store import blank
from mstrain.session.training.train_session import TrainSession


class Summary(str):
    """Text that an interactive prompt shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [[_printable(cell) for cell in row] for row in rows]
    widths = [min(70, max(map(len, column))) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def summarize(network: Network, session: TrainSession | None) -> Summary:
    graph, types = network.graph, network.example().types
    trainable = session.setup.trainable if session else network.default_trainable
    roles = (
        dict.fromkeys(network.weights, "frozen")
        | dict.fromkeys(network.statistics, "statistic")
        | dict.fromkeys(trainable, "trains")
    )
    rows, listed = [("Layer", "Op", "Output", "Tensor", "Shape", "Role")], set()
    for node in graph.nodes:
        stored = [name for name in node.inputs if name in graph.tensors and graph.tensors[name].dtype.kind == "f"]
        stored = [
            name
            for name in dict.fromkeys(stored)
            if name not in listed and (name in roles or graph.tensors[name].size > 1)
        ]
        listed.update(stored)
        layer = (
            node.name or node.output(0),
            node.op,
            checks.shape_text(types[node.output(0)].shape) if node.output(0) in types else "",
        )
        for name in stored:
            label = f"{name} ({network.file.aliases[name]})" if name in network.file.aliases else name
            role = roles.get(name, "constant") + " int" * (name in roles and network.store.is_quantized(name))
            rows.append((*layer, label, checks.shape_text(graph.tensors[name].shape), role))
            layer = ("", "", "")
    ports = [("Input", spec) for spec in graph.inputs] + [("Output", spec) for spec in network.file.outputs]
    weights, training = (sum(graph.tensors[name].size for name in names) for names in (network.weights, trainable))
    held = sum(graph.tensors[name].nbytes for name in graph.variables)
    lines = [
        *_table([(side, spec.name, checks.shape_text(spec.shape), str(spec.dtype)) for side, spec in ports]),
        "",
        *_table(rows),
        "",
        f"{len(graph.nodes):,} nodes; {weights:,} parameters, of which {training:,} train",
    ]
    lines.append(f"Memory: {checks.size_text(held)} for the weights")
    return Summary("\n".join([*lines, *(_training(session) if session else ())]))


def _training(session: TrainSession) -> Iterator[str]:
    setup, values = session.setup, session.network.store.values
    origin = "as stored, " if setup.stored else ""
    yield f"Training: {origin}{setup.objective.label} with {setup.optimizer.label}, in {setup.precision}"
    state, gradients = (
        sum(values[name].nbytes for name in names) for names in (session.optimizer.names, setup.trainable)
    )
    yield f"  {checks.size_text(state)} for the optimizer's state, {checks.size_text(gradients)} for gradients"
    step = session.last_step
    if not step and setup.memory_budget and (types := _default_types(session)):
        try:
            step = session.steps.build(session.goal, types)
        except ValueError as error:
            yield f"  {error}"
            return
    if step:
        budget = f" of a budget of {checks.size_text(setup.memory_budget)}" if setup.memory_budget else ""
        yield f"  Plan for batches of {step.types.size}: {step.plan.describe(step.types.size)}"
        yield f"  {checks.size_text(step.need)}{budget} in all, with activations and scratch"
    else:
        yield "  The plan and the activations' bytes follow from the first batch."


def _default_types(session: TrainSession) -> BatchTypes | None:
    """The types of the batches that `fit` would make, if the model and its loss tell them."""
    network, objective = session.network, session.setup.objective
    if isinstance(objective, CustomLoss) or not all(
        isinstance(size, int) for spec in network.inputs.specs for size in spec.shape[1:]
    ):
        return None
    size = default_batch_size(network)
    inputs = [
        blank((size, *shape[1:]), spec.dtype)
        for spec, shape in zip(network.inputs.specs, example_shapes(network.graph))
    ]
    output = network.at(tuple(array.shape for array in inputs))[1][0].shape
    for shape, dtype in ((without_axis(output, objective.class_axis), np.int32), (output, np.float32)):
        with contextlib.suppress(ValueError):
            return session.check(tuple(inputs), blank(shape, dtype)).types
    return None
