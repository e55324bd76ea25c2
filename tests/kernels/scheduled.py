"""Running a fused graph as a step does."""

from unittest import mock

import jax
import pytest

from mstrain.kernels import KernelSet
from mstrain.session.programs import program
from mstrain.session.programs.lowering import lower
from mstrain.session.programs.schedule import JaxSegment, schedule
from mstrain.session.programs.spec import Goal
from mstrain.session.programs.step_function import step_function


def run_scheduled(graph, given):
    """The graph's results, by name."""
    routines = KernelSet()
    results, _ = jax.jit(step_function(graph, schedule(graph), routines))(given)
    return jax.block_until_ready(results)


class _FoundStep(BaseException):
    pass


def step_parts(goal, call):
    """The parts of the first step for `goal` that `call` needs: "program", or the ops of a JAX segment.

    The call ends before that step is compiled.
    """
    compile_spec = program.compile_spec

    def intercept(spec):
        if spec.goal == goal:
            raise _FoundStep(spec)
        return compile_spec(spec)

    with mock.patch.object(program, "compile_spec", intercept), pytest.raises(_FoundStep) as found:
        call()
    parts = schedule(lower(found.value.args[0])).parts
    return [
        [node.attrs.get("of", node.op) for node in part.nodes] if isinstance(part, JaxSegment) else "program"
        for part in parts
    ]


def assert_steps_are_one_program(model, x, y, **options):
    """Those of `fit` with `options`, of `evaluate` and of `predict`."""
    assert step_parts(Goal.TRAIN, lambda: model.fit(x, y, batch_size=len(y), verbose=0, **options)) == ["program"]
    assert step_parts(Goal.EVALUATE, lambda: model.evaluate(x, y, batch_size=len(y), verbose=0)) == ["program"]
    assert step_parts(Goal.PREDICT, lambda: model.predict(x, batch_size=len(y))) == ["program"]
