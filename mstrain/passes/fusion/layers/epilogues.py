"""Steps move into the kernel that computes their input.

    y = Conv(x, w); z = Steps(y: add r, activate, store)  ->  y, z = Conv(x, w: store, add r, activate, store)

A store that nothing reads any more is pruned afterwards. Steps stay apart if they need a sum over the whole input.
"""

from mstrain.kernels.steps import RESULT_COUNTS, STORE
from mstrain.ops.kernel_ops.calls import KernelCall
from mstrain.passes.fusion.builder import FusionBuilder

_MOST_STEPS = 12  # each is unrolled over a whole register tile


def attach_epilogues(builder: FusionBuilder) -> None:
    """Merge each call that only applies steps into the call before it, where that is possible."""
    position = 0
    while position < len(builder.items):
        item = builder.items[position]
        if not (isinstance(item, KernelCall) and item.op == "KernelSteps" and _attach(builder, position, item)):
            position += 1


def _attach(builder: FusionBuilder, position: int, follower: KernelCall) -> bool:
    value = follower.sources[0].tensor
    first = next((i for i in reversed(range(position)) if value in builder.items[i].outputs), None)
    if first is None or not isinstance(producer := builder.items[first], KernelCall):
        return False
    pairs = producer.results_by_step()
    stored = next((i for i, pair in enumerate(pairs) if pair == (STORE[0], (value,))), None)
    if stored is None or len(pairs) + len(follower.steps) > _MOST_STEPS:
        return False
    if producer.channels != follower.channels and any(step.uses_channels for step in follower.steps):
        return False
    # Steps that change the value can only go where no later step wants it as it was.
    only_observes = all(step.kind in RESULT_COUNTS for step in follower.steps)
    if not only_observes and any(step.kind not in RESULT_COUNTS for step, _ in pairs[stored:]):
        return False
    at = stored + 1 if only_observes else len(pairs)
    return builder.combine(
        first, position, producer.with_steps([*pairs[:at], *follower.results_by_step(), *pairs[at:]])
    )
