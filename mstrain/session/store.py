"""The one copy of a model's variables."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from mstrain.formats.mapped import drop_pages
from mstrain.graph import Graph, Quantized, Stored
from mstrain.graph.enums import FilterLayout
from mstrain.graph.windows import Ints, filter_perm, inverse
from mstrain.ops import OPS, attributes
from mstrain.session import forks


class Store:
    """Weights, statistics and optimizer state on the device.

    Filters, and the optimizer's slots for them, are kept in the order that kernels read. `read` and `write` speak the
    source's layout, and always copy: a step overwrites the buffers in `values`, which are JAX's arrays or
    NumPy's. Whatever changes a variable puts another object there.

    Attributes:
        perms: The transpose from the source's layout to the one that is kept, where they differ.
        written: The variables that were set, other than by a step, since a `fit` last ended.
        writes: How often any was set.
        draws: How many predictions have drawn random numbers.
    """

    def __init__(self, perms: Mapping[str, Ints]) -> None:
        self.values: dict[str, Any] = {}
        self.perms = dict(perms)
        self._lock = threading.RLock()
        self.written: set[str] = set()
        self.writes = self.draws = 0

    def __getstate__(self) -> dict[str, Any]:
        # Views of the buffers: whoever copies or pickles them holds the lock.
        values = {name: jax.tree.map(np.asarray, value) for name, value in self.values.items()}
        return vars(self) | {"values": values, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        # A pool's worker that raised while it unpickled its task would leave the pool waiting. It raises on first use.
        if forks.jax_is_usable():
            for name, value in self.values.items():
                self.values[name] = _on_device(value)

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """Held while buffers are read or overwritten, so that other threads can use a model that trains."""
        forks.require_usable_jax()
        return self._lock

    def shape(self, name: str) -> Ints:
        kept = self.values[name].shape
        return tuple(kept[axis] for axis in inverse(self.perms[name])) if name in self.perms else kept

    def read(self, name: str) -> np.ndarray:
        with self.lock:
            return np.array(self.to_source(name, self.values[name]), order="C")

    def read_all(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Copies that all come from one step."""
        with self.lock:
            return {name: self.read(name) for name in names}

    def read_stored(self, name: str) -> Stored:
        """Like `read`, but a quantised weight stays quantised. No step overwrites one, so it comes as read-only views."""
        with self.lock:
            tensor = self._in_source_layout(name, jax.device_get(self.values[name]))
            if isinstance(tensor, Quantized):
                return jax.tree.map(lambda part: np.asarray(part, order="C"), tensor)
            return np.array(tensor, order="C")

    def to_source(self, name: str, kept: Any) -> np.ndarray:
        """A view, in the source's layout, of an array that is laid out as the variable `name` is kept."""
        return self._in_source_layout(name, np.asarray(jax.device_get(kept)))

    def _in_source_layout(self, name: str, kept: Any) -> Any:
        return kept.transpose(inverse(self.perms[name])) if name in self.perms else kept

    def to_kept(self, name: str, tensor: Stored) -> Any:
        """A copy on the device, laid out as the variable `name` is kept."""
        tensor = tensor.transpose(self.perms[name]) if name in self.perms else tensor
        return _on_device(tensor)

    def write(self, tensors: Mapping[str, Stored]) -> None:
        """Set all of `tensors`, or none."""
        with self.lock:
            self.values.update({name: self.to_kept(name, tensor) for name, tensor in tensors.items()})
            self.written.update(tensors)
            self.writes += 1

    def add_slot(self, name: str, tensor: np.ndarray, owner: str) -> None:
        """Add a variable that pairs element by element with the weight `owner`."""
        if owner in self.perms and tensor.shape == self.shape(owner):
            self.perms[name] = self.perms[owner]
        self.write({name: tensor})

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            del self.values[name]
            self.perms.pop(name, None)

    def stand_in(self, name: str) -> Stored:
        """A tensor of the variable's type, in the source's layout, that takes no memory."""
        # Transposing packed values allocates them.
        return _blank_like(self._in_source_layout(name, _blank_like(self.values[name])))

    def describe(self, graph: Graph) -> Graph:
        """`graph` with stand-ins for the tensors that are variables here."""
        held = {name: self.stand_in(name) for name in graph.tensors if name in self.values}
        return graph.replace(tensors={**graph.tensors, **held}, variables=frozenset(held))

    def is_quantized(self, name: str) -> bool:
        return isinstance(self.values[name], Quantized)


def _on_device(tensor: Stored) -> Any:
    def placed(part: Any) -> jax.Array:
        # No step overwrites a quantised weight, so its buffers can be shared.
        if isinstance(tensor, Quantized) and isinstance(part, jax.Array):
            return part
        copy = np.array(part, order="C")
        drop_pages(part)
        return jax.device_put(copy)

    return jax.tree.map(placed, tensor)


def copied(tensor: Stored) -> Stored:
    """A copy on the host. It stays quantised if it has levels."""
    has_levels = isinstance(tensor, Quantized) and tensor.has_levels
    return jax.tree.map(np.array, tensor) if has_levels else np.array(tensor)


def _blank_like(tensor: Stored) -> Stored:
    return jax.tree.map(lambda part: blank(part.shape, part.dtype), tensor)


def blank(shape: Ints, dtype: Any = np.float32) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def filter_perms(graph: Graph, weights: Iterable[str]) -> dict[str, Ints]:
    """The transpose to kernel order of each of `weights` that is read only as a filter, and always in one layout."""
    perms = {}
    for name in weights:
        layouts = {
            attributes(node)["filter_layout"] if position in OPS[node.op].filters else None
            for node in graph.readers(name)
            for position, value in enumerate(node.inputs)
            if value == name
        }
        rank = graph.tensors[name].ndim
        if len(layouts) == 1 and rank > 2 and (layout := layouts.pop()) not in (None, FilterLayout.SIO):
            perms[name] = filter_perm(rank, str(layout), FilterLayout.SIO)
    return perms
