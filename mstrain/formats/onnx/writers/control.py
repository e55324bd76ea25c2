"""Branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

from mstrain.formats.onnx.emitter import OnnxBuilder, writer
from mstrain.formats.onnx.hints import BOOL, INT, Hint
from mstrain.formats.onnx.writers.shapes import flipped
from mstrain.graph import Graph


def _noted(builder: OnnxBuilder, names: Sequence[str], hints: Sequence[Hint]) -> list[str]:
    builder.hints.update(zip(names, hints, strict=True))
    return list(names)


def _truth(builder: OnnxBuilder, name: str) -> str:
    if not name:
        raise ValueError("its condition cannot be written")
    truth = builder.cast(name, BOOL)
    scalar = truth if builder.hints[truth].rank == 0 else builder.add("Reshape", truth, builder.vector(()))
    return _noted(builder, [scalar], [Hint(BOOL, 0)])[0]


def _results(builder: OnnxBuilder, outputs: Sequence[str], carried: Sequence[str]) -> list[Hint]:
    """The hints of a loop's results, from the outputs of its body."""
    inner = [builder.hints[name] for name in outputs]
    return [*(builder.hints[name] for name in carried), *(hint.stacked() for hint in inner[len(carried) :])]


@writer("If")
def branch(builder: OnnxBuilder, condition: str, *operands: str, then_branch: Graph, else_branch: Graph) -> list[str]:
    # ONNX's checker and its runtimes refuse a file with a branch whose shapes cannot agree.
    if builder.never_runs("then_branch") != builder.never_runs("else_branch"):
        return builder.emit(else_branch if builder.never_runs("then_branch") else then_branch, operands)
    yes = builder.subgraph((), lambda: builder.emit(then_branch, operands))
    no = builder.subgraph((), lambda: builder.emit(else_branch, operands))
    hints = [builder.hints[a].either(builder.hints[b]) for a, b in zip(yes.outputs, no.outputs, strict=True)]
    return _noted(
        builder, builder.add_many("If", len(hints), _truth(builder, condition), then_branch=yes, else_branch=no), hints
    )


def _loop(
    builder: OnnxBuilder, most: str, proceed: str, carried: Sequence[str], build: Callable[..., Sequence[str]]
) -> list[str]:
    """`build` takes the round's number, the condition and the carried values."""
    body = builder.subgraph([Hint(INT, 0), Hint(BOOL, 0), *(builder.hints[name] for name in carried)], build)
    hints = _results(builder, body.outputs[1:], carried)
    return _noted(builder, builder.add_many("Loop", len(hints), most, proceed, *carried, body=body), hints)


@writer("While", "TripCount")
def while_loop(
    builder: OnnxBuilder, *operands: str, condition: Graph, body: Graph, carried: int, **contents: Any
) -> list[str]:
    """A TripCount's `contents` repeat its operands."""
    fixed, counts = operands[carried:], builder.node.op == "TripCount"

    def one_round(number: str, _: str, *state: str) -> list[str]:
        moved = builder.emit(body, (*state[:carried], *fixed))
        count = _noted(builder, [builder.add("Add", number, builder.constant(1))], [Hint(INT, 0)]) if counts else []
        return [(all(moved) and _truth(builder, builder.emit(condition, (*moved, *fixed))[0])) or "", *moved, *count]

    start = [*operands[:carried], *[builder.constant(0)] * counts]
    results = _loop(builder, "", _truth(builder, builder.emit(condition, operands)[0]), start, one_round)
    return results[carried:] if counts else results


@writer("Scan")
def scan(
    builder: OnnxBuilder, *operands: str, body: Graph, carried: int, sequences: int, length: Any, reverse: bool
) -> list[str]:
    state, walked, fixed = operands[:carried], operands[carried : carried + sequences], operands[carried + sequences :]
    if not walked:

        def one_round(_: str, going: str, *values: str) -> list[str]:
            return [going, *builder.emit(body, (*values, *fixed))]

        results = _loop(builder, builder.scalar(length), builder.constant(True), state, one_round)
        stacked = [flipped(builder, name, 0) if reverse else name for name in results[carried:]]
        return _noted(builder, [*results[:carried], *stacked], [builder.hints[name] for name in results])
    given = [*(builder.hints[name] for name in state), *(builder.hints[name].stacked(-1) for name in walked)]
    step = builder.subgraph(given, lambda *values: builder.emit(body, (*values, *fixed)))
    hints = _results(builder, step.outputs, state)
    ways = {"scan_input_directions": sequences, "scan_output_directions": len(hints) - carried}
    attrs = {key: (1,) * count for key, count in ways.items() if reverse}
    return _noted(
        builder,
        builder.add_many("Scan", len(hints), *state, *walked, body=step, num_scan_inputs=sequences, **attrs),
        hints,
    )
