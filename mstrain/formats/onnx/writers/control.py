"""Branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

from mstrain.formats.onnx.emitter import OnnxBuilder, writer
from mstrain.formats.onnx.hints import BOOL, INT, Hint
from mstrain.formats.onnx.writers.shapes import flipped
from mstrain.graph import Graph


def _noted(out: OnnxBuilder, names: Sequence[str], hints: Sequence[Hint]) -> list[str]:
    out.hints.update(zip(names, hints, strict=True))
    return list(names)


def _truth(out: OnnxBuilder, name: str) -> str:
    if not name:
        raise ValueError("its condition cannot be written")
    truth = out.cast(name, BOOL)
    scalar = truth if out.hints[truth].rank == 0 else out.add("Reshape", truth, out.vector(()))
    return _noted(out, [scalar], [Hint(BOOL, 0)])[0]


def _results(out: OnnxBuilder, outputs: Sequence[str], carried: Sequence[str]) -> list[Hint]:
    """The hints of a loop's results, from the outputs of its body."""
    inner = [out.hints[name] for name in outputs]
    return [*(out.hints[name] for name in carried), *(hint.stacked() for hint in inner[len(carried) :])]


@writer("If")
def branch(out: OnnxBuilder, condition: str, *operands: str, then_branch: Graph, else_branch: Graph) -> list[str]:
    # ONNX's checker and its runtimes refuse a file with a branch whose shapes cannot agree.
    if out.never_runs("then_branch") != out.never_runs("else_branch"):
        return out.emit(else_branch if out.never_runs("then_branch") else then_branch, operands)
    yes = out.subgraph((), lambda: out.emit(then_branch, operands))
    no = out.subgraph((), lambda: out.emit(else_branch, operands))
    hints = [out.hints[a].either(out.hints[b]) for a, b in zip(yes.outputs, no.outputs, strict=True)]
    return _noted(out, out.add_many("If", len(hints), _truth(out, condition), then_branch=yes, else_branch=no), hints)


def _loop(
    out: OnnxBuilder, most: str, proceed: str, carried: Sequence[str], build: Callable[..., Sequence[str]]
) -> list[str]:
    """`build` takes the round's number, the condition and the carried values."""
    body = out.subgraph([Hint(INT, 0), Hint(BOOL, 0), *(out.hints[name] for name in carried)], build)
    hints = _results(out, body.outputs[1:], carried)
    return _noted(out, out.add_many("Loop", len(hints), most, proceed, *carried, body=body), hints)


@writer("While", "TripCount")
def while_loop(
    out: OnnxBuilder, *operands: str, condition: Graph, body: Graph, carried: int, **contents: Any
) -> list[str]:
    """A TripCount's `contents` repeat its operands."""
    fixed, counts = operands[carried:], out.node.op == "TripCount"

    def one_round(number: str, _: str, *state: str) -> list[str]:
        moved = out.emit(body, (*state[:carried], *fixed))
        count = _noted(out, [out.add("Add", number, out.constant(1))], [Hint(INT, 0)]) if counts else []
        return [(all(moved) and _truth(out, out.emit(condition, (*moved, *fixed))[0])) or "", *moved, *count]

    start = [*operands[:carried], *[out.constant(0)] * counts]
    results = _loop(out, "", _truth(out, out.emit(condition, operands)[0]), start, one_round)
    return results[carried:] if counts else results


@writer("Scan")
def scan(
    out: OnnxBuilder, *operands: str, body: Graph, carried: int, sequences: int, length: Any, reverse: bool
) -> list[str]:
    state, walked, fixed = operands[:carried], operands[carried : carried + sequences], operands[carried + sequences :]
    if not walked:

        def one_round(_: str, going: str, *values: str) -> list[str]:
            return [going, *out.emit(body, (*values, *fixed))]

        results = _loop(out, out.scalar(length), out.constant(True), state, one_round)
        stacked = [flipped(out, name, 0) if reverse else name for name in results[carried:]]
        return _noted(out, [*results[:carried], *stacked], [out.hints[name] for name in results])
    given = [*(out.hints[name] for name in state), *(out.hints[name].stacked(-1) for name in walked)]
    step = out.subgraph(given, lambda *values: out.emit(body, (*values, *fixed)))
    hints = _results(out, step.outputs, state)
    ways = {"scan_input_directions": sequences, "scan_output_directions": len(hints) - carried}
    attrs = {key: (1,) * count for key, count in ways.items() if reverse}
    return _noted(
        out, out.add_many("Scan", len(hints), *state, *walked, body=step, num_scan_inputs=sequences, **attrs), hints
    )
