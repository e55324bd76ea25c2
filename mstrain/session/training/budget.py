"""Choosing the fastest way to take a step within a memory budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from mstrain import checks
from mstrain.session.programs.lowering import TOTAL_WEIGHT
from mstrain.session.store import Store
from mstrain.session.training.recipes import REPORT_HEAD

_ATTEMPTS = 5
_LEAST_SHARE = 0.15  # cuts seldom keep less
_OVERHEAD = 1.04  # memory comes in whole pages, some of them huge
_LAST_SHARES = (0.33, 0.0)  # the fewest kept is not always the smallest peak
_MARGIN = 0.02  # of the budget, so that a second attempt does not miss by a hair


class Runnable(Protocol):
    @property
    def working_bytes(self) -> int:
        """The memory that a call takes, beside the variables and the batch."""

    def __call__(self, store: Store, inputs: dict[str, Any]) -> list[Any]: ...


class Plan(NamedTuple):
    """How a step saves memory.

    Attributes:
        examples: How many run at a time.
        share: How much of their activations is kept for the backward pass; the rest is computed again.
    """

    examples: int
    share: float = 1.0

    def describe(self, batch_size: int) -> str:
        ways = [f"micro-batches of {self.examples}"] * (self.examples < batch_size)
        if self.share < 1:
            ways.append(
                f"keeping {self.share:.0%} of the activations" if self.share else "keeping the fewest activations"
            )
        return ", ".join(ways) or "whole batches, keeping all activations"


@dataclass(frozen=True)
class Workload:
    """What the choice of a plan depends on.

    Attributes:
        held: The bytes that every plan needs: optimizer state, accumulators and the batch.
        gradients: The bytes of one set of gradients.
        split_cost: The time that each micro-batch adds, as a share of the step's.
        can_split: Whether micro-batches give the same result.
    """

    batch_size: int
    held: int
    gradients: int
    split_cost: float
    can_split: bool

    def need(self, plan: Plan, step: Runnable) -> int:
        """Micro-batches need a set of accumulators as well."""
        return int(_OVERHEAD * (self.held + step.working_bytes + self.gradients * (plan.examples < self.batch_size)))

    @property
    def sizes(self) -> list[int]:
        counts = range(1, self.batch_size + 1) if self.can_split else [1]
        return sorted({-(-self.batch_size // count) for count in counts}, reverse=True)


def choose_plan(work: Workload, budget: int, build: Callable[[Plan], Runnable]) -> tuple[Plan, Runnable]:
    """The fastest plan whose compiled step fits. An estimate picks what to compile; the compiled sizes decide.

    Raises:
        ValueError: If none fits, with the smallest budget that would work.
    """
    needs: dict[Plan, int] = {}

    def attempt(plan: Plan) -> Runnable | None:
        step = build(plan)
        needs[plan] = work.need(plan, step)
        return step if needs[plan] <= budget else None

    plan = Plan(work.batch_size)
    if step := attempt(plan):
        return plan, step
    activations = max(int(needs[plan] / _OVERHEAD) - work.held - work.gradients, 1)
    room = float(budget / _OVERHEAD - work.held - work.gradients)
    for _ in range(_ATTEMPTS):
        if not (options := [option for option in _estimates(work, room, activations) if option[1] not in needs]):
            break
        plan = min(options)[1]
        if step := attempt(plan):
            return plan, step
        room -= needs[plan] - budget + _MARGIN * budget
    # These do not depend on the budget, so the smallest of them is found again when the user asks for what it needs.
    last_resorts = [Plan(work.batch_size), *(Plan(work.batch_size, share) for share in _LAST_SHARES if work.gradients)]
    last_resorts.append(Plan(work.sizes[-1], 0.0 if work.gradients else 1.0))
    for plan in last_resorts:
        if plan not in needs and (step := attempt(plan)):
            return plan, step
    smallest = checks.size_text(min(needs[plan] for plan in last_resorts))
    reason = "" if work.can_split else " Micro-batches would not give the same result for this model."
    raise ValueError(
        f"memory_budget: batches of {work.batch_size} need at least {smallest}, "
        f"and the budget is {checks.size_text(budget)}. Raise it, use smaller batches or train fewer weights.{reason}"
    )


def _estimates(work: Workload, room: float, activations: int) -> list[tuple[float, Plan]]:
    """For each size of micro-batch that may fit, the time that it adds, and its plan."""
    found = []
    for size in work.sizes:
        count = -(-work.batch_size // size)
        share = min(1.0, (room - work.gradients * (count > 1)) * work.batch_size / (size * activations))
        if share >= (_LEAST_SHARE if work.gradients else 1):
            # The forward pass is a third of a step.
            found.append(((1 - share) / 3 + work.split_cost * count * (count > 1), Plan(size, int(share * 100) / 100)))
    return found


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
        return max(step.working_bytes for step in (*(step for _, step in self.parts), *filter(None, [self.apply])))

    def __call__(self, store: Store, inputs: dict[str, Any]) -> list[Any]:
        results = [
            [
                np.asarray(output)
                for output in step(store, inputs | {name: inputs[name][examples] for name in self.names})
            ]
            for examples, step in self.parts
        ]
        reports = np.array([result[0] for result in results], np.float64)
        accepted, losses, weights = reports[:, :REPORT_HEAD].T
        report = reports.sum(0)
        report[:2] = weights.any() and accepted[weights > 0].all(), losses @ weights / (weights.sum() or 1)
        if self.apply:
            # Gradients over NaN are rejected, and the accumulators cleared all the same.
            total = np.float32(weights.sum() if report[0] else np.nan)
            report[0] = np.asarray(self.apply(store, {TOTAL_WEIGHT: total})[0])[0]
        return [report, *map(np.concatenate, zip(*(result[1:] for result in results)))]
