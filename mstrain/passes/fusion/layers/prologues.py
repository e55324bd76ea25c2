"""Cheap values are computed again by each kernel that reads them, and never stored.

    y = Steps(z: affine, activate, store); Conv(y, w); ConvWeightGrad(dy, y)
        ->  Conv(z: affine, activate; w); ConvWeightGrad(dy; z: affine, activate)

So a training step keeps one tensor for each convolution with BatchNorm and activation, not two or three.
"""

from collections import defaultdict
from dataclasses import replace

from mstrain.kernels import terms
from mstrain.kernels.peepholes import without_clamps
from mstrain.kernels.steps import ADD_SCALED, AFFINE, FIRST, RESULT_COUNTS, VALUE, Source, Step, StepKind
from mstrain.kernels.terms import Operand, Term
from mstrain.ops.kernel_ops.calls import COMPUTED_SOURCES, KernelCall
from mstrain.passes.fusion.builder import FusionBuilder

_MOST_COST, _MOST_READERS = 24, 4


def inline_prologues(builder: FusionBuilder) -> None:
    """Recompute each result of cheap steps in its readers, if all of them can."""
    readers = defaultdict(list)
    for position, item in enumerate(builder.items):
        for name in item.reads:
            readers[name].append(position)
    for item in builder.items:  # later items are replaced on the way
        if not (isinstance(item, KernelCall) and item.op == "KernelSteps"):
            continue
        steps = item.sources[0].steps
        for step, names in item.results_by_step():
            if step.kind not in RESULT_COUNTS:
                steps += (step,)
            elif step.kind is StepKind.STORE and _is_cheap(steps) and names[0] not in builder.source.results:
                computed = Source(item.sources[0].tensor, steps)
                _inline(builder, names[0], computed, item.channels, readers[names[0]])


def _is_cheap(steps: tuple[Step, ...]) -> bool:
    """Reading a second tensor costs as much as storing the result, unless that is BatchNorm's input, which stays anyway."""
    reads_no_tensor = all(not step.tensors or step.formula == ADD_SCALED for step in steps)
    return reads_no_tensor and sum(step.cost for step in steps) <= _MOST_COST


def _inline(builder: FusionBuilder, name: str, computed: Source, channels: int, positions: list[int]) -> None:
    calls = [item for position in positions if isinstance(item := builder.items[position], KernelCall)]
    changed = [_recomputing(call, name, computed, channels) for call in calls]
    if len(calls) == len(positions) <= _MOST_READERS and not any(name in call.reads for call in changed):
        for position, call in zip(positions, changed):
            builder.items[position] = call


def _recomputing(call: KernelCall, name: str, computed: Source, channels: int) -> KernelCall:
    """`call` with `computed` wherever it can stand for `name`."""
    sources = list(call.sources)
    for position in COMPUTED_SOURCES[call.op]:
        if sources[position].tensor == name and call.shapes[position][-1] == channels:
            sources[position] = Source(computed.tensor, computed.steps + sources[position].steps)
    steps = [
        _slope_from(computed, step) if _is_slope_at(name, step) and call.channels == channels else step
        for step in call.steps
    ]
    return replace(call, sources=tuple(sources), steps=tuple(steps))


def _is_slope_at(name: str, step: Step) -> bool:
    """Whether a step reads no other tensor than `name`, and does more than add it or multiply by it."""
    ops = {part.op for part in terms.parts(step.formula) if isinstance(part, Term)}
    is_linear = ops <= {"Add", "Mul", "MulAdd"}
    return step.kind is StepKind.APPLY and step.operands[: step.tensors] == (name,) and not is_linear


def _slope_from(computed: Source, slope: Step) -> Step:
    """An activation's gradient, with the value that it needs recomputed from a BatchNorm's input if that works."""
    steps = computed.steps
    if len(steps) == 2 and _has_same_slope_at_input(steps[1], slope):
        steps = steps[:1]
    if len(steps) != 1 or steps[0].formula != AFFINE:
        return slope
    vectors = [Operand(2 + index) for index in range(len(slope.operands) + 1)]
    normalised = terms.substituted(AFFINE, [FIRST, *vectors[-2:]])
    formula = terms.substituted(slope.formula, [VALUE, normalised, *vectors[:-2]])
    return replace(slope, operands=(computed.tensor, *slope.operands[1:], *steps[0].operands), formula=formula)


def _has_same_slope_at_input(activation: Step, slope: Step) -> bool:
    """Whether a gradient that is given an activation's output could as well be given its input, as that of ReLU can."""
    if activation.operands:
        return False
    output = terms.substituted(activation.formula, [FIRST])
    at_output = terms.rewritten(slope.formula, lambda part: output if part == FIRST else part)
    return without_clamps(at_output) == slope.formula
