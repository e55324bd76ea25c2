"""Choosing the fastest way to take a step within a memory budget."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mstrain import checks
from mstrain.session.programs.program import Runnable

_ATTEMPTS = 5
_LEAST_SHARE = 0.15  # cuts seldom keep less
_OVERHEAD = 1.04  # memory comes in whole pages, some of them huge
_LAST_SHARES = (0.33, 0.0)  # the fewest kept is not always the smallest peak
_MARGIN = 0.02  # of the budget, so that a second attempt does not miss by a hair


class MemoryPlan(NamedTuple):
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

    def need(self, plan: MemoryPlan, step: Runnable) -> int:
        """Micro-batches need a set of accumulators as well."""
        return int(_OVERHEAD * (self.held + step.working_bytes + self.gradients * (plan.examples < self.batch_size)))

    @property
    def sizes(self) -> list[int]:
        counts = range(1, self.batch_size + 1) if self.can_split else [1]
        return sorted({-(-self.batch_size // count) for count in counts}, reverse=True)


def choose_plan(work: Workload, budget: int, build: Callable[[MemoryPlan], Runnable]) -> tuple[MemoryPlan, Runnable]:
    """The fastest plan whose compiled step fits. An estimate picks what to compile; the compiled sizes decide.

    Raises:
        ValueError: If none fits, with the smallest budget that would work.
    """
    needs: dict[MemoryPlan, int] = {}

    def attempt(plan: MemoryPlan) -> Runnable | None:
        step = build(plan)
        needs[plan] = work.need(plan, step)
        return step if needs[plan] <= budget else None

    plan = MemoryPlan(work.batch_size)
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
    last_resorts = [
        MemoryPlan(work.batch_size),
        *(MemoryPlan(work.batch_size, share) for share in _LAST_SHARES if work.gradients),
    ]
    last_resorts.append(MemoryPlan(work.sizes[-1], 0.0 if work.gradients else 1.0))
    for plan in last_resorts:
        if plan not in needs and (step := attempt(plan)):
            return plan, step
    smallest = checks.size_text(min(needs[plan] for plan in last_resorts))
    given = checks.size_text(budget)
    if given == smallest:  # both are rounded up
        given = f"{budget:,} bytes"
    reason = "" if work.can_split else " Micro-batches would not give the same result for this model."
    raise ValueError(
        f"memory_budget: batches of {work.batch_size} need at least {smallest}, "
        f"and the budget is {given}. Raise it, use smaller batches or train fewer weights.{reason}"
    )


def _estimates(work: Workload, room: float, activations: int) -> list[tuple[float, MemoryPlan]]:
    """For each size of micro-batch that may fit, the time that it adds, and its plan."""
    found = []
    for size in work.sizes:
        count = -(-work.batch_size // size)
        share = min(1.0, (room - work.gradients * (count > 1)) * work.batch_size / (size * activations))
        if share >= (_LEAST_SHARE if work.gradients else 1):
            # The forward pass is a third of a step.
            found.append(
                ((1 - share) / 3 + work.split_cost * count * (count > 1), MemoryPlan(size, int(share * 100) / 100))
            )
    return found
