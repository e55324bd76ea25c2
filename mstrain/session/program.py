"""A lowered graph, compiled, and run on the variables of a store."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import jax

from mstrain import kernels
from mstrain.graph import Graph, Quantized
from mstrain.ops import run
from mstrain.passes.split import split
from mstrain.session.interrupts import Deferred
from mstrain.session.lowering import Recipe, lower
from mstrain.session.store import Store

T = TypeVar("T")

_MOST_PROGRAMS = 32


class Executable:
    """A specialised graph as one XLA computation. Variables that it updates are donated.

    Attributes:
        inputs: The graph's inputs that it reads.
        updated: The variables that it replaces.
        read: The other variables that it reads.
    """

    def __init__(self, graph: Graph) -> None:
        needed = graph.ancestors(graph.results)
        self.inputs = tuple(name for name in graph.input_names if name in needed)
        self.updated = tuple(graph.updates)
        self.read = tuple(sorted(graph.variables.difference(self.updated)))

        def step(updated: list[Any], read: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            values = run(graph, dict(zip((*self.updated, *self.read, *self.inputs), (*updated, *read, *inputs))))
            return [values[graph.updates[name]] for name in self.updated], [values[name] for name in graph.outputs]

        def types(names: Sequence[str]) -> list[Any]:
            examples = [
                graph.tensors.get(name) if name in graph.tensors else jax.ShapeDtypeStruct(*graph.types[name])
                for name in names
            ]
            return jax.tree.map(lambda example: jax.ShapeDtypeStruct(example.shape, example.dtype), examples)

        traced = jax.jit(kernels.merge_calls(step) if kernels.enabled() else step, donate_argnums=0)
        with kernels.recording() as self.kernels:
            lowered = traced.lower(types(self.updated), types(self.read), types(self.inputs))
        self.compiled = lowered.compile()

    def __call__(self, variables: dict[str, Any], given: dict[str, Any]) -> list[Any]:
        arguments = [variables[name] for name in self.updated], [variables[name] for name in self.read]
        inputs = [given[name] for name in self.inputs]
        # Between the call and the update, the variables' old buffers are gone and their new ones are held by nothing.
        with Deferred():
            updated, outputs = self.compiled(*arguments, inputs)
            variables.update(zip(self.updated, updated))
        return outputs


class Program:
    """A recipe, compiled. What depends on frozen variables alone runs again only when one of those was replaced."""

    def __init__(self, recipe: Recipe) -> None:
        graph = lower(recipe)
        # Expanding a quantised weight ahead of time would keep it in memory as floats.
        settled = {name for name in recipe.frozen & graph.variables if not isinstance(graph.tensors[name], Quantized)}
        ahead, main = split(graph, [*graph.input_names, *(graph.variables - settled)])
        self._ahead = Executable(ahead) if ahead.outputs else None
        self._ahead_names = ahead.outputs
        self._prepared: dict[str, Any] = {}
        self._prepared_from: list[Any] = []
        self.main = Executable(main)

    def __call__(self, store: Store, inputs: dict[str, Any]) -> list[Any]:
        """Run on `inputs`, by name, and apply the updates to `store`."""
        if self._ahead:
            sources = [store.values[name] for name in self._ahead.read]
            if not self._prepared or any(map(operator.is_not, sources, self._prepared_from)):
                self.release()
                self._prepared = dict(zip(self._ahead_names, self._ahead(store.values, {})))
                self._prepared_from = sources
            inputs = inputs | self._prepared
        return self.main(store.values, inputs)

    def release(self) -> None:
        """Free what was computed ahead of time."""
        self._prepared, self._prepared_from = {}, []


class Recent(Generic[T]):
    """The things that were built most recently, by key, so that ever new shapes do not fill memory."""

    def __init__(self) -> None:
        self.items: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        if key in self.items:
            self.items.move_to_end(key)
            return self.items[key]
        item = self.items[key] = build()
        if len(self.items) > _MOST_PROGRAMS:
            self.items.popitem(last=False)
        return item
