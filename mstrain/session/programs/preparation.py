"""What a program computes ahead of time from frozen variables: folded and packed weights, mostly."""

import itertools
import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from mstrain.passes.quantization.dequantize import part_names
from mstrain.session.programs.executable import Executable
from mstrain.session.store import Store

_ALWAYS_KEPT = 8
_KEPT_BYTES = 256 * 10**6
_calls = itertools.count()
_of_store: "weakref.WeakKeyDictionary[Store, weakref.WeakSet[Preparation]]" = weakref.WeakKeyDictionary()


class QuantizedInputs:
    """The inputs of an executable that are parts of quantised variables."""

    def __init__(self, inputs: Iterable[str], variables: Iterable[str]) -> None:
        taken = set(inputs)
        self.parts = {name: part_names(name) for name in sorted(variables) if not taken.isdisjoint(part_names(name))}

    def of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {part: array for name, parts in self.parts.items() for part, array in zip(parts, values[name].parts)}


class Preparation:
    """An executable that runs once, and again when a variable that it reads is replaced.

    Attributes:
        key: Those with the same key compute the same, as programs for other shapes often do, and share their results.
    """

    def __init__(self, executable: Executable, key: str | None, variables: Iterable[str]) -> None:
        self.executable, self.key = executable, key
        self._quantized = QuantizedInputs(executable.inputs, variables)
        self._read = (*executable.read, *self._quantized.parts)
        self._results: dict[str, Any] = {}
        self._sources: list[Any] = []
        self._last_call = 0

    def results(self, store: Store) -> dict[str, Any]:
        """By name. The caller holds the store's lock."""
        self._last_call = next(_calls)
        sources = [*map(store.values.__getitem__, self._read)]
        if not self._is_from(sources):
            self.release()
            self._results, self._sources = self._find_or_compute(store, sources), sources
        return self._results

    def release(self) -> None:
        self._results, self._sources = {}, []

    def _is_from(self, sources: list[Any]) -> bool:
        return bool(self._results) and all(map(operator.is_, sources, self._sources))

    def _find_or_compute(self, store: Store, sources: list[Any]) -> dict[str, Any]:
        others = _of_store.setdefault(store, weakref.WeakSet())
        others.add(self)
        for other in others:
            if self.key and other.key == self.key:
                if other._is_from(sources):
                    return other._results
                other.release()
        _make_room(others)
        return dict(zip(self.executable.outputs, self.executable(store.values, self._quantized.of(store.values))))


def _make_room(preparations: Iterable[Preparation]) -> None:
    """Programs for many shapes could otherwise hold many copies of the model."""
    held: dict[object, int] = {}
    for preparation in sorted(preparations, key=lambda preparation: -preparation._last_call):
        held.setdefault(preparation.key or preparation, sum(array.nbytes for array in preparation._results.values()))
        if len(held) > _ALWAYS_KEPT and sum(held.values()) > _KEPT_BYTES:
            preparation.release()
