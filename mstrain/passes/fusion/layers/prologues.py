"""Cheap values are computed again by each kernel that reads them, and never stored.

    y = Steps(z: affine, activate, store); Conv(y, w); ConvWeightGrad(dy, y)
        ->  Conv(z: affine, activate; w); ConvWeightGrad(dy; z: affine, activate)

So a training step keeps one tensor for each convolution with BatchNorm and activation, not two or three.
"""

from collections import defaultdict
from dataclasses import replace

from mstrain.graph.enums import Activation
from mstrain.kernels.steps import RESULT_COUNTS, Do, Source, Step
from mstrain.ops.kernel_ops.calls import COMPUTED_SOURCES, KernelCall
from mstrain.passes.fusion.plan import FusionBuilder

_CHEAP_STEPS = (Do.BIAS, Do.SCALE, Do.AFFINE, Do.ADD_SCALED, Do.ACTIVATE)
_MOST_COST, _MOST_READERS = 24, 4
_SAME_SLOPE_AT_INPUT = (Activation.RELU, Activation.RELU6)


def inline_prologues(plan: FusionBuilder) -> None:
    """Recompute each result of cheap steps in its readers, if all of them can."""
    readers = defaultdict(list)
    for position, item in enumerate(plan.items):
        for name in item.reads:
            readers[name].append(position)
    for item in plan.items:  # later items are replaced on the way
        if not (isinstance(item, KernelCall) and item.op == "KernelSteps"):
            continue
        steps = item.sources[0].steps
        for step, names in item.results_by_step():
            if step.do not in RESULT_COUNTS:
                steps += (step,)
            elif step.do is Do.STORE and _is_cheap(steps) and names[0] not in plan.graph.results:
                recipe = Source(item.sources[0].tensor, steps)
                _inline(plan, names[0], recipe, item.channels, readers[names[0]])


def _is_cheap(steps: tuple[Step, ...]) -> bool:
    return all(step.do in _CHEAP_STEPS for step in steps) and sum(step.cost for step in steps) <= _MOST_COST


def _inline(plan: FusionBuilder, name: str, recipe: Source, channels: int, positions: list[int]) -> None:
    calls = [item for position in positions if isinstance(item := plan.items[position], KernelCall)]
    changed = [_recomputing(call, name, recipe, channels) for call in calls]
    if len(calls) == len(positions) <= _MOST_READERS and not any(name in call.reads for call in changed):
        for position, call in zip(positions, changed):
            plan.items[position] = call


def _recomputing(call: KernelCall, name: str, recipe: Source, channels: int) -> KernelCall:
    """`call` with the recipe wherever it can stand for `name`."""
    sources = list(call.sources)
    for position in COMPUTED_SOURCES[call.op]:
        if sources[position].tensor == name and call.shapes[position][-1] == channels:
            sources[position] = Source(recipe.tensor, recipe.steps + sources[position].steps)
    steps = [
        _slope_from(recipe, step) if (step.do, step.operands, call.channels) == (Do.SLOPE, (name,), channels) else step
        for step in call.steps
    ]
    return replace(call, sources=tuple(sources), steps=tuple(steps))


def _slope_from(recipe: Source, slope: Step) -> Step:
    """An activation's gradient, with the value that it needs recomputed from a BatchNorm's input if that works."""
    steps = recipe.steps
    if slope.activation[0] in _SAME_SLOPE_AT_INPUT and steps[1:] == (Step(Do.ACTIVATE, (), slope.activation),):
        steps = steps[:1]
    is_affine = len(steps) == 1 and steps[0].do is Do.AFFINE
    return replace(slope, operands=(recipe.tensor, *steps[0].operands)) if is_affine else slope
