"""Choosing the fastest way to take a step within a memory budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mstrain import checks
from mstrain.graph import Graph, Quantized
from mstrain.session.programs.program import Runnable
from mstrain.session.store import Store

_ATTEMPTS = 5
_LEAST_SHARE = 0.15  # rematerialisation seldom gets below this share of the activations
_OVERHEAD = 1.04  # memory comes in whole pages, some of them huge
_LAST_SHARES = (0.33, 0.0)  # keeping the fewest activations does not always give the smallest peak
_MARGIN = 0.02  # of the budget, so that a second attempt does not miss narrowly
_LARGE_WEIGHTS = 400e6  # bytes; about what a process that trains takes for all else
_ROOM_BESIDE_WEIGHTS = 0.6  # of their bytes


class MemoryPlan(NamedTuple):
    """How a step saves memory.

    Attributes:
        micro_batch_size: How many examples run at a time.
        kept_share: How much of their activations is kept for the backward pass; the rest is computed again.
    """

    micro_batch_size: int
    kept_share: float = 1.0

    def describe(self, batch_size: int) -> str:
        ways = []
        if self.micro_batch_size < batch_size:
            ways.append(f"micro-batches of {self.micro_batch_size}")
        if self.kept_share == 0:
            ways.append("keeping the fewest activations")
        elif self.kept_share < 1:
            ways.append(f"keeping {self.kept_share:.0%} of the activations")
        return ", ".join(ways) or "whole batches, keeping all activations"


@dataclass(frozen=True)
class StepCosts:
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

    def bytes_needed(self, plan: MemoryPlan, step: Runnable) -> int:
        accumulators = self.gradients if plan.micro_batch_size < self.batch_size else 0
        return int(_OVERHEAD * (self.held + step.working_bytes + accumulators))

    @property
    def sizes(self) -> list[int]:
        """The sizes of micro-batch that split a batch evenly, largest first."""
        counts = range(1, self.batch_size + 1) if self.can_split else [1]
        return sorted({math.ceil(self.batch_size / count) for count in counts}, reverse=True)


def default_room(graph: Graph, store: Store) -> float:
    """The bytes that a training step without a budget aims at.

    Whoever keeps a large language model in fewer than 8 bits is short of memory, and its activations would outgrow
    its weights.
    """
    packed = sum(
        value.nbytes for value in store.values.values() if isinstance(value, Quantized) and value.encoding.bits
    )
    is_large = packed > _LARGE_WEIGHTS and any(node.op == "Attention" for node in graph.nodes)
    return _ROOM_BESIDE_WEIGHTS * packed if is_large else math.inf


def choose_plan(costs: StepCosts, budget: int, build: Callable[[MemoryPlan], Runnable]) -> tuple[MemoryPlan, Runnable]:
    """The fastest plan whose compiled step fits. An estimate picks what to compile; the compiled sizes decide.

    Raises:
        ValueError: If none fits, with the smallest budget that would work.
    """
    needs: dict[MemoryPlan, int] = {}

    def attempt(plan: MemoryPlan) -> Runnable | None:
        step = build(plan)
        needs[plan] = costs.bytes_needed(plan, step)
        return step if needs[plan] <= budget else None

    plan = MemoryPlan(costs.batch_size)
    if step := attempt(plan):
        return plan, step
    activations = max(int(needs[plan] / _OVERHEAD) - costs.held - costs.gradients, 1)
    room = float(budget / _OVERHEAD - costs.held - costs.gradients)
    for _ in range(_ATTEMPTS):
        options = [(time, option) for time, option in _estimates(costs, room, activations) if option not in needs]
        if not options:
            break
        _, plan = min(options)
        if step := attempt(plan):
            return plan, step
        room -= needs[plan] - budget + _MARGIN * budget
    # These do not depend on the budget, so the smallest of them is found again when the user asks for what it needs.
    last_resorts = [MemoryPlan(costs.batch_size)]
    if costs.gradients:
        last_resorts += [MemoryPlan(costs.batch_size, share) for share in _LAST_SHARES]
    last_resorts.append(MemoryPlan(costs.sizes[-1], 0.0 if costs.gradients else 1.0))
    for plan in last_resorts:
        if plan not in needs and (step := attempt(plan)):
            return plan, step
    smallest = checks.size_text(min(needs[plan] for plan in last_resorts))
    given = checks.size_text(budget)
    if given == smallest:  # both are rounded up
        given = f"{budget:,} bytes"
    reason = "" if costs.can_split else " Micro-batches would not give the same result for this model."
    raise ValueError(
        f"memory_budget: batches of {costs.batch_size} need at least {smallest}, "
        f"and the budget is {given}. Raise it, use smaller batches or train fewer weights.{reason}"
    )


def _estimates(costs: StepCosts, room: float, activations: int) -> list[tuple[float, MemoryPlan]]:
    """For each size of micro-batch that may fit, the time that it adds, and its plan."""
    found = []
    for size in costs.sizes:
        count = math.ceil(costs.batch_size / size)
        accumulators, split_time = (costs.gradients, costs.split_cost * count) if count > 1 else (0, 0.0)
        share = min(1.0, (room - accumulators) * costs.batch_size / (size * activations))
        if share >= (_LEAST_SHARE if costs.gradients else 1):
            recompute_time = (1 - share) / 3  # the forward pass is a third of a step
            found.append((recompute_time + split_time, MemoryPlan(size, int(share * 100) / 100)))
    return found
