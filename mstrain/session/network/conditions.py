"""Finding out which branches a model's inputs take."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from mstrain.graph import Graph
from mstrain.graph.windows import Ints
from mstrain.passes.branches import Choices, Decide
from mstrain.session.lru_cache import LruCache
from mstrain.session.programs.program import Program
from mstrain.session.programs.spec import Goal, ProgramSpec
from mstrain.session.store import Store

_DecisionTree = dict[Choices, tuple[str, Program] | None]
"""A decision tree: for the branches taken so far, the next condition and its program, or None if there is none."""


class Conditions:
    """Computes the conditions of one graph's branches, each with a small program of its own."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_shapes: LruCache[_DecisionTree] = LruCache()

    def answer(self, inputs: Mapping[str, np.ndarray], walk: Callable[[Decide], object]) -> Choices:
        """The branches that `inputs` take. `walk` traverses the graph, and is called only for a path not seen before."""
        tree = self._by_shapes.get(tuple([array.shape for array in inputs.values()]), dict)
        choices: Choices = ()
        while decision := tree.get(choices):
            name, program = decision
            choices += ((name, self._holds(program, inputs)),)
        if choices in tree:
            return choices
        truths = dict(choices)

        def decide(condition: Graph) -> bool:
            (name,) = condition.outputs
            if name not in truths:
                program = self._compile(condition)
                tree[tuple(truths.items())] = name, program
                truths[name] = self._holds(program, inputs)
            return truths[name]

        walk(decide)
        tree[tuple(truths.items())] = None
        return tuple(truths.items())

    def _compile(self, condition: Graph) -> Program:
        shapes = tuple(cast(Ints, spec.shape) for spec in condition.inputs)
        perms = {name: perm for name, perm in self._store.perms.items() if name in condition.variables}
        return Program(ProgramSpec(Goal.PREDICT, condition, shapes, perms))

    def _holds(self, program: Program, inputs: Mapping[str, np.ndarray]) -> bool:
        return bool(np.asarray(program(self._store, dict(inputs))[0]).any())
