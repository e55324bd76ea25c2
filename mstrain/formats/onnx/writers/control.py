"""Branches and loops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mstrain.formats.decompositions.loops import scan_operands
from mstrain.formats.onnx.emitter import OnnxBuilder, writer
from mstrain.formats.onnx.hints import BOOL, INT
from mstrain.formats.onnx.writers.shapes import flipped
from mstrain.graph import Graph
from mstrain.graph.symbolic import SymbolicType

_COUNT, _TRUTH = SymbolicType((), INT), SymbolicType((), BOOL)


def _truth(builder: OnnxBuilder, name: str) -> str:
    if not name:
        raise ValueError("its condition cannot be written")
    truth = builder.cast(name, BOOL)
    scalar = truth if builder.known_rank(truth) == 0 else builder.add("Reshape", truth, builder.vector(()))
    builder.types[scalar] = _TRUTH
    return scalar


@writer("If")
def branch(builder: OnnxBuilder, condition: str, *operands: str, **branches: Graph) -> Sequence[str]:
    possible = [key for key in branches if not builder.never_runs(key)]
    if len(possible) == 1:
        # ONNX's checker and its runtimes refuse a file with a branch whose shapes cannot agree.
        return builder.emit(branches[possible[0]], operands)
    sides = {key: builder.subgraph(0, partial(builder.emit, graph, operands)) for key, graph in branches.items()}
    return builder.add_many("If", len(sides["then_branch"].outputs), _truth(builder, condition), **sides)


def _loop(builder: OnnxBuilder, inputs: Sequence[str], build: Callable[..., Sequence[str]]) -> Sequence[str]:
    """`inputs` are the most rounds, the condition and the carried values. `build` takes them as a round sees them."""

    def one_round(number: str, going: str, *state: str) -> Sequence[str]:
        builder.types.update({number: _COUNT, going: _TRUTH})
        return build(number, going, *state)

    body = builder.subgraph(len(inputs), one_round)
    return builder.add_many("Loop", len(body.outputs) - 1, *inputs, body=body)


@writer("While", "TripCount")
def while_loop(builder: OnnxBuilder, *operands: str, carried: int, **attrs: Any) -> Sequence[str]:
    """A TripCount carries its count beside the other values. Its further attributes repeat its operands."""
    fixed, counts = operands[carried:], builder.node.op == "TripCount"

    def goes_on(state: Sequence[str]) -> str:
        return _truth(builder, builder.emit(attrs["condition"], (*state, *fixed))[0])

    def one_round(number: str, _: str, *state: str) -> list[str]:
        moved = builder.emit(attrs["body"], (*state[:carried], *fixed))
        results = [goes_on(moved) if all(moved) else "", *moved]
        if counts:
            results.append(builder.add("Add", number, builder.constant(1)))
            builder.types.update({state[-1]: _COUNT, results[-1]: _COUNT})
        return results

    inputs = ["", goes_on(operands[:carried]), *operands[:carried]]
    if counts:
        return _loop(builder, [*inputs, builder.constant(0)], one_round)[carried:]
    return _loop(builder, inputs, one_round)


@writer("Scan")
def scan(builder: OnnxBuilder, *operands: str, body: Graph, carried: int, **attrs: Any) -> Sequence[str]:
    state, walked, fixed = scan_operands(builder.node.replace(inputs=operands))

    def step(*values: str) -> list[str]:
        return builder.emit(body, (*values, *fixed))

    if not walked:
        inputs = builder.scalar(attrs["length"]), builder.constant(True), *state
        results = _loop(builder, inputs, lambda number, going, *values: [going, *step(*values)])
        stacked = [flipped(builder, name, 0) if attrs["reverse"] else name for name in results[carried:]]
        return [*results[:carried], *stacked]
    fields = {"body": builder.subgraph(carried + len(walked), step), "num_scan_inputs": len(walked)}
    if attrs["reverse"]:
        fields["scan_input_directions"] = (1,) * len(walked)
        fields["scan_output_directions"] = (1,) * (len(body.outputs) - carried)
    return builder.add_many("Scan", len(body.outputs), *state, *walked, **fields)
