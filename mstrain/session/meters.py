"""Metrics as the train loop drives them, and their totals over an epoch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mstrain import checks
from mstrain.ops.training.losses import IGNORED_LABEL
from mstrain.passes.analysis.outputs import OutputMeaning


@dataclass(frozen=True)
class OutputForm:
    """How the loss reads an output and its labels, which metrics follow.

    Attributes:
        position: The output's place among the model's, or None if labels may describe several.
        exclusive: Each example, token or pixel has one class, as under a cross-entropy.
        ignored: The label that does not count.
        masks_elements: The ignored label may mask single elements of the output. A regression has no such label.
        aligned: Each label belongs to one position of the output. That is not so under CTC.
    """

    meaning: OutputMeaning = field(default_factory=OutputMeaning)
    position: int | None = None
    exclusive: bool = False
    ignored: int = IGNORED_LABEL
    masks_elements: bool = False
    aligned: bool = True


class Meter(ABC):
    """A metric as the loop drives it.

    Attributes:
        output: The output that it was given for, if any.
        batch_sums: Runs inside the step, on predictions and labels. Without it, `take` gets those on the host.
        checks_labels: Whether it refuses some labels that the loss lets pass.
    """

    name: str
    output: str | None = None
    batch_sums: Callable[..., Any] | None = None
    checks_labels = False

    @abstractmethod
    def follow(self, form: OutputForm) -> None:
        """Learn how the loss reads the output and the labels. It is called before the meter is used."""

    def check_labels(self, shapes: Sequence[tuple[int, ...]], y: tuple[Any, ...]) -> None:  # noqa: B027
        """Refuse labels that `take` would, for predictions of these shapes."""

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def take(self, *batch: Any) -> None:
        """Accumulate the result of `batch_sums`, or else a batch's predictions and labels."""

    @abstractmethod
    def value(self) -> Any: ...

    @abstractmethod
    def get_state(self) -> Any: ...

    @abstractmethod
    def set_state(self, state: Any) -> None: ...


class Outcome(NamedTuple):
    """What a step reports.

    Attributes:
        accepted: Whether the loss and gradients were finite, and the batch had any weight.
        measured: For each meter, the arguments of `take`, or a list of them for several calls.
        terms: For a sum of losses, each output's loss times its weight, and that weight.
    """

    accepted: bool
    loss: float
    weight: float
    measured: list[Any]
    terms: Mapping[str, Sequence[float]] = {}


def summed_loss(terms: Mapping[str, Sequence[float]]) -> float:
    """The sum of the means of `Outcome.terms`. A term without weight adds nothing."""
    return sum(total / weight for total, weight in terms.values() if weight)


class Totals:
    """The loss and metrics over the batches of one epoch, with each example counted once."""

    def __init__(self, meters: Sequence[Meter]) -> None:
        self.meters = meters
        self.loss_sum = self.weight = 0.0
        self.batches = 0
        self.terms: dict[str, list[float]] = {}
        for meter in self.meters:
            meter.clear()

    def add(self, outcome: Outcome) -> None:
        if outcome.weight:
            self.loss_sum += outcome.loss * outcome.weight
        self.weight += outcome.weight
        self.batches += 1
        for name, (total, weight) in outcome.terms.items():
            sums = self.terms.setdefault(name, [0.0, 0.0])
            if weight:
                sums[:] = sums[0] + total, sums[1] + weight
        for meter, arguments in zip(self.meters, outcome.measured):
            for call in arguments if isinstance(arguments, list) else (arguments,):
                meter.take(*call)

    def logs(self) -> dict[str, Any]:
        if not self.batches:
            return {}
        logs: dict[str, Any] = {"loss": self.loss_sum / self.weight if self.weight else math.nan}
        if self.terms and self.weight:
            logs["loss"] = summed_loss(self.terms)
        for name, (total, weight) in self.terms.items():
            logs[f"{name}_loss"] = total / weight if weight else math.nan
        for meter in self.meters:
            value = checks.numeric(f"the result of the metric {meter.name!r}", meter.value())
            logs[meter.name] = value.copy() if value.ndim else float(value)
        return logs

    def get_state(self) -> dict[str, Any]:
        return {
            "sums": [self.loss_sum, self.weight, self.batches],
            "terms": {name: list(sums) for name, sums in self.terms.items()},
            "meters": [meter.get_state() for meter in self.meters],
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.loss_sum, self.weight, self.batches = state["sums"]
        self.terms = {name: list(sums) for name, sums in state.get("terms", {}).items()}
        for meter, meter_state in zip(self.meters, state["meters"], strict=True):
            meter.set_state(meter_state)
