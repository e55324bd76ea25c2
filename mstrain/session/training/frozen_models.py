"""The models that an objective runs frozen: the reference, and those that it calls."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mstrain.graph import Graph
from mstrain.session.network.core import Network
from mstrain.session.programs.program import Runnable
from mstrain.session.store import Store


def _kept(name: str) -> str:
    return f"reference/{name}"


class ReferenceModel:
    """A network as it was at `compile`. The store holds copies of what has changed or may change, and of nothing else.

    Attributes:
        is_used: Whether a trace has run it.
    """

    def __init__(self, network: Network, changing: Collection[str]) -> None:
        self._network, self._changing = network, changing
        self._copied: list[str] = []
        self.is_used = self.is_released = False
        for name in sorted(changing):
            self._keep(name, network.store.values[name].copy())

    def _keep(self, name: str, value: Any) -> None:
        store = self._network.store
        store.values[_kept(name)] = value
        if name in store.perms:
            store.perms[_kept(name)] = store.perms[name]
        self._copied.append(name)

    @property
    def variables(self) -> list[str]:
        """The copies of what training changes, which a checkpoint needs if the objective reads them."""
        return [_kept(name) for name in self._copied if self.is_used and name in self._changing]

    def release(self) -> None:
        self._network.store.remove(map(_kept, self._copied))
        self._copied, self.is_released = [], True

    def keep_replaced(self, before: Mapping[str, Any]) -> bool:
        """Keep the frozen tensors that no longer have the values `before`, and tell whether there were any."""
        count, values = len(self._copied), self._network.store.values
        for name, old in before.items():
            is_shared = not self.is_released and name in values and _kept(name) not in values
            if is_shared and values[name] is not old and not np.array_equal(values[name], old):
                self._keep(name, old)
        return len(self._copied) > count

    def of(self, graph: Graph) -> Graph:
        """One of the network's graphs, on the reference's variables."""
        if self.is_released:
            raise ValueError(
                "net.reference: the objective did not use it in its first training step, so it was not kept. "
                "Use it for every kind of batch."
            )
        self.is_used = True
        return self._network.store.describe(graph.renamed({name: _kept(name) for name in self._copied}))


def borrowed(number: int, name: str) -> str:
    """What a step calls a variable of the other model `number`."""
    return f"<model {number}>/{name}"


@dataclass
class Borrowing:
    """A program that also reads other models' variables. They are not copied, so it sees them as they are now.

    Attributes:
        lenders: Each other model's store, and the step's name for each of its variables.
    """

    program: Runnable
    lenders: Sequence[tuple[Store, Mapping[str, str]]]

    @property
    def working_bytes(self) -> int:
        return self.program.working_bytes

    def __call__(self, store: Store, inputs: dict[str, Any]) -> list[Any]:
        with self._lent_to(store):
            return self.program(store, inputs)

    @contextlib.contextmanager
    def _lent_to(self, store: Store) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # One order for all, as two models may teach each other in two threads.
            for each in sorted({store, *(lender for lender, _ in self.lenders)}, key=id):
                stack.enter_context(each.lock)
            lent = {}
            for lender, names in self.lenders:
                for name, alias in names.items():
                    value = lender.values[name]
                    # A model that calls itself cannot read the buffers that its step overwrites.
                    lent[alias] = value.copy() if lender is store and not lender.is_quantized(name) else value
            try:
                store.values.update(lent)
                yield
            finally:
                for alias in lent:
                    store.values.pop(alias, None)
