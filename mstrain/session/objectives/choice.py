"""From the `loss` of `compile` to an objective, and the facts about the output that a `Loss` states."""

import dataclasses
from typing import Any

from mstrain import checks
from mstrain.formats.model_file import ModelFile
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.outputs import LINEAR, SIGMOID, SOFTMAX, StatedOutput
from mstrain.session.network.core import Network
from mstrain.session.network.outputs import float_outputs, output_meaning
from mstrain.session.objectives.losses import CustomLoss, FileLoss, Objective
from mstrain.session.objectives.named import (
    BinaryCrossEntropyLoss,
    CrossEntropyLoss,
    CTCLoss,
    DiceLoss,
    NamedLoss,
    RegressionLoss,
)
from mstrain.session.objectives.options import LOSS_NAMES, Loss

_CLASSIFICATION: dict[str, type[NamedLoss]] = {
    "cross_entropy": CrossEntropyLoss,
    "kl": CrossEntropyLoss,
    "binary_cross_entropy": BinaryCrossEntropyLoss,
    "dice": DiceLoss,
}


def choose_objective(network: Network, loss: Any) -> Objective:
    file = network.file
    floats = float_outputs(file)
    position = floats[0] if len(floats) == 1 else None
    if loss is None:
        if not file.training:
            raise ValueError(
                f"loss: this model stores none, so compile needs one of {', '.join(LOSS_NAMES)}, or a function"
            )
        return FileLoss(output_meaning(file), position, file.training)
    if callable(loss):
        return CustomLoss(output_meaning(file), position, loss)
    if not isinstance(loss, Loss):
        loss = Loss(checks.instance("loss", loss, str, f"one of {', '.join(LOSS_NAMES)}, a Loss or a function"))
    if not floats:
        raise ValueError(f"loss: the output {file.outputs[0].name!r} is {file.outputs[0].dtype}, which has no gradient")
    if position is None:
        raise ValueError(
            f"loss: a model with the outputs {list(file.graph.outputs)} needs a function (y_pred, y), got {str(loss)!r}"
        )
    meaning = output_meaning(_with_stated(file, loss), position)
    if loss.name not in (*_CLASSIFICATION, "ctc"):
        return RegressionLoss(meaning, position, loss)
    meaning.require_scale("loss")
    if loss.name == "ctc":
        return CTCLoss(meaning, position, loss, int(network.batch_axes[position] == 1))
    return _CLASSIFICATION[loss.name](meaning, position, loss)


def remember_stated(network: Network, loss: Any) -> None:
    """Keep what a checked `loss` says of its output for later losses, metrics, heads and exports."""
    if isinstance(loss, Loss):
        network.file = _with_stated(network.file, loss)


def _with_stated(file: ModelFile, loss: Loss) -> ModelFile:
    if loss.from_logits is None and loss.class_axis is None:
        return file
    name = file.graph.outputs[float_outputs(file)[0]]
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
