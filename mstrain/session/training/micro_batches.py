"""Taking a step in parts of its batch, to save memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mstrain.session.programs.program import Runnable
from mstrain.session.programs.spec import REPORT_HEAD, TOTAL_WEIGHT
from mstrain.session.store import Store


@dataclass
class MicroBatches:
    """A step that runs its batch in parts, and gives what one run would.

    Attributes:
        parts: Each part's examples, and the program for its size.
        names: The inputs that hold examples.
        apply: If the parts accumulate gradients, the program that takes the optimizer's step from them.
    """

    parts: Sequence[tuple[slice, Runnable]]
    names: Sequence[str]
    apply: Runnable | None

    @property
    def working_bytes(self) -> int:
        largest = max(step.working_bytes for _, step in self.parts)
        return max(largest, self.apply.working_bytes) if self.apply else largest

    def __call__(self, store: Store, inputs: dict[str, Any]) -> list[Any]:
        results = []
        for examples, step in self.parts:
            outputs = step(store, inputs | {name: inputs[name][examples] for name in self.names})
            results.append([np.asarray(output) for output in outputs])
        reports = np.array([result[0] for result in results], np.float64)
        accepted, losses, weights = reports[:, :REPORT_HEAD].T
        report = reports.sum(0)
        report[0] = weights.any() and accepted[weights > 0].all()
        report[1] = losses @ weights / (weights.sum() or 1)
        if self.apply:
            # Dividing by NaN makes the step reject the gradients, but still clear the accumulators.
            total = np.float32(weights.sum() if report[0] else np.nan)
            report[0] = np.asarray(self.apply(store, {TOTAL_WEIGHT: total})[0])[0]
        return [report, *map(np.concatenate, zip(*(result[1:] for result in results)))]
