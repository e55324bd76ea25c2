"""Running a fused graph as a step does."""

import jax

from mstrain.kernels import KernelSet
from mstrain.session.programs.schedule import schedule
from mstrain.session.programs.step_function import step_function


def run_scheduled(graph, given):
    """The graph's results, by name."""
    routines = KernelSet()
    results, _ = jax.jit(step_function(graph, schedule(graph), routines))(given)
    return jax.block_until_ready(results)
