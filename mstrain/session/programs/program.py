"""A lowered graph, compiled, and run on the variables of a store."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from mstrain.session.programs.compiler import compile_recipe
from mstrain.session.programs.lowering import Recipe
from mstrain.session.store import Store

T = TypeVar("T")

_MOST_PROGRAMS = 32


class Program:
    """A recipe, compiled. What depends on frozen variables alone runs again only when one of those was replaced."""

    def __init__(self, recipe: Recipe) -> None:
        self._ahead, self.main = compile_recipe(recipe)
        self._prepared: dict[str, Any] = {}
        self._prepared_from: list[Any] = []

    def __call__(self, store: Store, inputs: dict[str, Any]) -> list[Any]:
        """Run on `inputs`, by name, and apply the updates to `store`."""
        if self._ahead:
            sources = [store.values[name] for name in self._ahead.read]
            if not self._prepared or any(map(operator.is_not, sources, self._prepared_from)):
                self.release()
                self._prepared = dict(zip(self._ahead.outputs, self._ahead(store.values, {})))
                self._prepared_from = sources
            inputs = inputs | self._prepared
        return self.main(store.values, inputs)

    @property
    def working_bytes(self) -> int:
        """The memory that a call takes, beside the variables and the batch."""
        sizes = [part.compiled.memory_analysis() for part in (self._ahead, self.main) if part]
        results = sum(size.output_size_in_bytes - size.alias_size_in_bytes for size in sizes)
        return results + max(part.scratch_bytes for part in (self._ahead, self.main) if part)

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
