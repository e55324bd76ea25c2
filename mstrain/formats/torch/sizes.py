"""Which axes of the inputs are free, and whether one trace holds for all their sizes.

An axis is free if the module also runs at a much different size. A trace takes the example's side of each `if` on a size,
and notes that as a guard. Where a guard fails, the trace must be shown to agree with the module, or the axis is fixed.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from mstrain.formats.torch.runs import Runner, are_close

Axis = tuple[int, int]
"""The position of an input, and one of its axes."""
Axes = tuple[Axis, ...]

BATCH = "batch"

_MOST_PARTNERS = 6
_LARGEST_TRIAL = 8200
_TRIAL_ELEMENTS = 2**24


class FreeSize(NamedTuple):
    """Axes that have one size, which may vary. `traced` is a size above 1 that the module takes."""

    name: str
    axes: Axes
    traced: int


def resized(inputs: Sequence[Tensor], sizes: Mapping[Axes, int]) -> list[Tensor]:
    """The inputs cut or repeated along some axes."""
    result = list(inputs)
    for axes, size in sizes.items():
        for position, axis in axes:
            x = result[position]
            result[position] = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return result


def traced_inputs(runner: Runner, free: Sequence[FreeSize]) -> list[Tensor]:
    return resized(runner.interface.examples, {size.axes: size.traced for size in free})


def outputs_or_none(runner: Runner, inputs: Sequence[Tensor]) -> dict[str, Tensor] | None:
    try:
        return runner.run(inputs)
    except Exception:
        return None


def free_sizes(runner: Runner) -> list[FreeSize]:
    """The free sizes. Axes of several inputs share one if the module takes no change of one alone."""
    examples = runner.interface.examples
    lengths = {(position, axis): size for position, x in enumerate(examples) for axis, size in enumerate(x.shape)}

    @functools.cache
    def varies(axes: Axes) -> bool:
        size = lengths[axes[0]]
        others = [2 * size, size // 2] if size > 3 else [2 * size]
        return any(outputs_or_none(runner, resized(examples, {axes: other})) for other in others)

    # First axes change together if they can, since an input of one row would also pass alone, by broadcasting.
    batch = tuple(axis for axis in lengths if axis[1] == 0 and lengths[axis] == next(iter(lengths.values())))
    batch = batch if batch and varies(batch) else ()
    groups = _with_masks(runner, [axis for axis in lengths if axis not in batch])
    free: list[Axes] = []
    for axes in groups:
        if any(axes[0] in found for found in free):
            continue
        partners = [other for other in groups if other != axes and lengths[other[0]] == lengths[axes[0]]]
        partners = sorted(partners, key=lambda other: other[0][1] != axes[0][1])[:_MOST_PARTNERS]
        subsets = (part for count in range(len(partners) + 1) for part in itertools.combinations(partners, count))
        if found := next(filter(varies, (_union(axes, *part) for part in subsets)), None):
            joined = [other for other in free if set(other) & set(found)]
            free = [*(other for other in free if other not in joined), _union(found, *joined)]
    names = {batch: BATCH} if batch else {}
    names |= {axes: f"{runner.interface.names[axes[0][0]]}_{axes[0][1]}" for axes in free}
    return [FreeSize(name, axes, max(lengths[axes[0]], 2)) for axes, name in names.items()]


def _union(*groups: Axes) -> Axes:
    return tuple(sorted(set().union(*groups)))


def _with_masks(runner: Runner, axes: Sequence[Axis]) -> list[Axes]:
    """Group each axis of a mask with that of the input before it, since Transformers pads a mask of another length."""
    leaders = list(range(len(runner.interface.examples)))
    for position in leaders[1:]:
        if _is_mask(runner, position):
            leaders[position] = leaders[position - 1]
    groups: dict[Axis, list[Axis]] = {}
    for position, axis in axes:
        groups.setdefault((leaders[position], axis), []).append((position, axis))
    return [tuple(group) for group in groups.values()]


def _is_mask(runner: Runner, position: int) -> bool:
    """Whether an input is a mask for the one before it: by its name, or as 0s and 1s that no output's shape follows."""
    examples = runner.interface.examples
    before, x = examples[position - 1 : position + 1]
    if x.shape != before.shape or x.ndim < 2:
        return False
    if "mask" in runner.interface.names[position]:
        return True
    if x.is_floating_point() or x.max() > 1 or x.min() < 0 or before.max() <= 1:
        return False
    longer = outputs_or_none(runner, resized(examples, {((position, x.ndim - 1),): 2 * x.shape[-1]}))
    return longer is not None and [y.shape for y in longer.values()] == [y.shape for y in runner.run(examples).values()]


class Verdict(NamedTuple):
    """What the guards of a trace mean for its free sizes.

    Attributes:
        dynamic: The sizes that stay free.
        untried: For some of those, a size at which a guard fails, but which is too large to try.
    """

    dynamic: list[FreeSize]
    untried: dict[str, int]


def judge_guards(runner: Runner, program: ExportedProgram, free: Sequence[FreeSize], inputs: list[Tensor]) -> Verdict:
    """Compare the `program`, traced for `inputs`, with the module at sizes where its guards fail."""
    placeholders = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    stand_ins = [placeholders[name] for name in program.graph_signature.user_inputs]
    dims = {size: [stand_ins[position].shape[axis] for position, axis in size.axes] for size in free}
    nodes = {size: [dim.node for dim in own if not isinstance(dim, int)] for size, own in dims.items()}
    symbolic = {size: own for size, own in nodes.items() if len(own) == len(size.axes) and own[0].expr.free_symbols}
    if not symbolic:
        return Verdict([], {})
    # `expr` is what is left of a size's symbol once the guards have made it equal to another.
    symbols = {size: [node._expr for node in own] for size, own in symbolic.items()}
    guards = {guard.expr for guard in next(iter(symbolic.values()))[0].shape_env.guards}
    traced = {symbol: size.traced for size, own in symbols.items() for symbol in own}
    forward, verdict = _unguarded(program), Verdict([], {})
    for size, own in symbols.items():
        relevant = [x for x in guards if not x.free_symbols.isdisjoint(own) and x.free_symbols <= traced.keys()]
        for other in _sizes_against(relevant, traced, own, size.traced):
            trial = resized(inputs, {size.axes: other}) if other <= _LARGEST_TRIAL else []
            if not trial or sum(x.numel() for x in trial) > _TRIAL_ELEMENTS:
                verdict.untried.setdefault(size.name, other)
            elif _differs(runner, forward, trial):
                break
        else:
            verdict.dynamic.append(size)
    return verdict


def _unguarded(program: ExportedProgram) -> Callable:
    """The program as ONNX has it, without its checks of sizes."""
    module = program.module(check_guards=False)
    for node in list(module.graph.nodes):
        if node.op == "call_function" and any(word in str(node.target) for word in ("_assert", "sym_constrain")):
            module.graph.erase_node(node)
    module.recompile()
    return module.forward


def _sizes_against(guards: Sequence[Any], traced: Mapping[Any, int], own: Sequence[Any], size: int) -> Iterator[int]:
    """For each guard, the nearest sizes below and above `size` at which it fails."""
    others = {symbol: value for symbol, value in traced.items() if symbol not in own}
    guards = list(dict.fromkeys(guard.xreplace(others) for guard in guards))
    bounds = {abs(int(number)) for guard in guards for number in guard.atoms() if number.is_Integer}
    near = (size + sign * step for step in (1, 2, 3, 4, 8, 16, 32, 64) for sign in (1, -1))
    scaled = (int(size * factor) for factor in (1 / 8, 1 / 4, 1 / 2, 2, 4, 8))
    candidates = {1, 2, 3, *near, *scaled, *(bound + step for bound in bounds if bound < 2**20 for step in (-1, 0, 1))}
    smaller = sorted((x for x in candidates if 0 < x < size), reverse=True)
    larger = sorted(x for x in candidates if x > size)
    for side in (smaller, larger):
        holding = guards
        for other in side:
            still = [guard for guard in holding if _holds(guard, dict.fromkeys(own, other))]
            if len(still) < len(holding):
                yield other
            holding = still


def _holds(guard: Any, sizes: Mapping[Any, int]) -> bool:
    try:
        return bool(guard.subs(sizes))
    except (ZeroDivisionError, AssertionError, TypeError):
        return True  # It follows another guard that has failed.


def _differs(runner: Runner, forward: Callable, inputs: list[Tensor]) -> bool:
    """Whether the trace gives other values than the module. Where either fails, nothing is silently wrong."""
    if (expected := outputs_or_none(runner, inputs)) is None:
        return False
    try:
        found = forward(*(x.clone() for x in inputs))
    except (RuntimeError, IndexError, AssertionError, ValueError):
        return False
    return len(found) != len(expected) or not all(map(are_close, expected.values(), found))
