"""From the `loss` of `compile` to an objective, and the facts about the output that a `Loss` states."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mstrain import checks
from mstrain.formats.model_file import ModelFile
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.outputs import LINEAR, SIGMOID, SOFTMAX, StatedOutput
from mstrain.session.meters import Meter, OutputForm
from mstrain.session.network.core import Network
from mstrain.session.network.outputs import float_outputs, output_meaning
from mstrain.session.objectives.base import BaseObjective
from mstrain.session.objectives.function import Objective, TracedLoss
from mstrain.session.objectives.label_forms import name_output, require_outputs
from mstrain.session.objectives.losses import CustomLoss, FileLoss
from mstrain.session.objectives.named import (
    BinaryCrossEntropyLoss,
    CrossEntropyLoss,
    CTCLoss,
    DiceLoss,
    NamedLoss,
    RegressionLoss,
)
from mstrain.session.objectives.options import LOSS_NAMES, Loss
from mstrain.session.objectives.summed import LossTerm, SummedLoss, UnplacedLoss

_CLASSIFICATION: dict[str, type[NamedLoss]] = {
    "cross_entropy": CrossEntropyLoss,
    "kl": CrossEntropyLoss,
    "binary_cross_entropy": BinaryCrossEntropyLoss,
    "dice": DiceLoss,
}


def choose_objective(
    network: Network, loss: Any, meters: Sequence[Meter], states: Collection[str] = ()
) -> BaseObjective:
    """`states` are the outputs that are carried, which no labels describe."""
    file, outputs, measured = network.file, network.graph.outputs, _measured(meters)
    require_outputs("metrics", measured, outputs)
    floats = [position for position in float_outputs(file) if outputs[position] not in states]
    labelled = tuple(name for name in outputs if name not in states) or outputs
    position = floats[0] if len(floats) == 1 else None
    if loss is None:
        if not file.training:
            raise ValueError(
                f"loss: this model stores none, so compile needs one of {', '.join(LOSS_NAMES)}, or a function"
            )
        return FileLoss(output_meaning(file), position, file.training, labelled=outputs)
    if isinstance(loss, Objective):
        labelled = tuple(name for name in outputs if name in measured) or outputs
        return TracedLoss(output_meaning(file), position, loss.function, labelled=labelled)
    if callable(loss):
        return CustomLoss(output_meaning(file, position), position, loss, labelled=labelled)
    if isinstance(loss, Mapping):
        return _summed(network, loss, measured)
    options = _options(loss, "a Loss, a function or a dict of them by output")
    if len(floats) > 1:
        return UnplacedLoss(output_meaning(file), None, options, labelled=labelled)
    return _placed(network, options, [outputs[position or 0]], measured)


def place_loss(network: Network, options: Loss, y: Mapping[str, Any], meters: Sequence[Meter]) -> BaseObjective:
    """One named loss, on each of the outputs that the labels `y` name."""
    require_outputs("y", y, network.graph.outputs)
    if not y:
        raise ValueError(f"y: expected labels for some of the outputs {list(network.graph.outputs)}, got an empty dict")
    return _placed(network, options, list(y), _measured(meters))


def _measured(meters: Sequence[Meter]) -> list[str]:
    """The outputs that have metrics of their own."""
    return [meter.output for meter in meters if meter.output is not None]


def _placed(network: Network, options: Loss, names: Sequence[str], measured: Sequence[str]) -> BaseObjective:
    if len({*names, *measured}) > 1:
        return _summed(network, dict.fromkeys(names, options), measured)
    return _named(network, options, network.graph.outputs.index(names[0]))


def _options(loss: Any, others: str) -> Loss:
    if isinstance(loss, Loss):
        return loss
    return Loss(checks.instance("loss", loss, str, f"one of {', '.join(LOSS_NAMES)}, {others}"))


def _summed(network: Network, losses: Mapping[str, Any], measured: Sequence[str]) -> SummedLoss:
    outputs = network.graph.outputs
    require_outputs("loss", losses, outputs)
    terms = []
    # The model's order, not the dict's, so that equal dicts give equal steps.
    for position, name in enumerate(outputs):
        if losses.get(name) is not None:
            try:
                terms.append(_term(network, losses[name], position))
            except (ValueError, TypeError) as error:
                name_output(error, name)
                raise
    if not terms:
        raise ValueError(f"loss: expected a loss for at least one of the outputs {list(outputs)}, got none")
    labelled = tuple(dict.fromkeys([*(term.name for term in terms), *measured]))
    first = terms[0]
    return SummedLoss(first.form.meaning, first.position if len(terms) == 1 else None, tuple(terms), labelled=labelled)


def _term(network: Network, loss: Any, position: int) -> LossTerm:
    if not callable(loss):
        named = _named(network, _options(loss, "a Loss or a function"), position)
        return LossTerm(position, dataclasses.replace(named, position=0))
    _require_gradient(network.file, position)
    name = network.graph.outputs[position]
    return LossTerm(position, CustomLoss(output_meaning(network.file, position), 0, loss, labelled=(name,)))


def _named(network: Network, options: Loss, position: int) -> NamedLoss:
    _require_gradient(network.file, position)
    name = network.graph.outputs[position]
    meaning = output_meaning(_with_stated(network.file, options, name), position)
    if options.name not in (*_CLASSIFICATION, "ctc"):
        return RegressionLoss(meaning, position, options, labelled=(name,))
    meaning.require_scale("loss")
    if options.name == "ctc":
        return CTCLoss(meaning, position, options, int(network.batch_axes[position] == 1), labelled=(name,))
    return _CLASSIFICATION[options.name](meaning, position, options, labelled=(name,))


def _require_gradient(file: ModelFile, position: int) -> None:
    if position not in float_outputs(file):
        spec = file.outputs[position]
        raise ValueError(f"loss: the output {spec.name!r} is {spec.dtype}, which has no gradient")


def _metric_form(network: Network, objective: BaseObjective, output: str | None) -> OutputForm:
    """How a metric is to read `output`, or else the output of the loss."""
    position = None if output is None else network.graph.outputs.index(output)
    if position in (None, objective.position):
        return objective.form
    if isinstance(objective, SummedLoss) and output in objective.term_names:
        return objective.terms[objective.term_names.index(output)].form
    return OutputForm(output_meaning(network.file, position), position)


def adopt(network: Network, objective: BaseObjective, meters: Sequence[Meter]) -> None:
    """Let the meters follow the loss, and keep what each `Loss` says of its output for later losses, heads and exports."""
    for meter in meters:
        meter.follow(_metric_form(network, objective, meter.output))
    for part in [term.objective for term in objective.terms] if isinstance(objective, SummedLoss) else [objective]:
        if isinstance(part, NamedLoss):
            network.file = _with_stated(network.file, part.options, part.labelled[0])


def _with_stated(file: ModelFile, loss: Loss, name: str) -> ModelFile:
    if loss.from_logits is None and loss.class_axis is None:
        return file
    stated = file.stated_outputs.get(name, StatedOutput())
    if loss.from_logits is not None:
        activation = SIGMOID if loss.name in ("binary_cross_entropy", "dice") else SOFTMAX
        stated = stated._replace(activation=LINEAR if loss.from_logits else activation)
    if loss.class_axis is not None:
        shape = GraphContext(file.graph).sizes[name].dims
        if shape is not None and not -len(shape) < loss.class_axis < len(shape):
            raise ValueError(
                f"class_axis: expected an axis of the output {name!r} {checks.shape_text(shape)} "
                f"other than that of the examples, got {loss.class_axis}"
            )
        stated = stated._replace(class_axis=loss.class_axis)
    return dataclasses.replace(file, stated_outputs={**file.stated_outputs, name: stated})
