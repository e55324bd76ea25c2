"""Copying and pickling a model. Its parts leave out compiled code, caches, locks and a running `fit`."""

import copy
import copyreg
import io
import pickle
from typing import Any, TypeVar

import numpy as np

from mstrain.session.store import Store

T = TypeVar("T")


def copied(model: T, store: Store, memo: dict[int, Any]) -> T:
    """The result of `__deepcopy__` for a model whose variables are in `store`. They all come from one step."""
    twin = memo[id(model)] = object.__new__(type(model))
    with store.lock:
        vars(twin).update(copy.deepcopy(vars(model), memo))
    return twin


def reduced(model: object, store: Store) -> tuple[Any, ...]:
    """The result of `__reduce__` for such a model."""
    # Plain pickle refuses closures, which optax's transformations and schedules are.
    import cloudpickle

    class ModelPickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if part is model:
                return copyreg.__newobj__, (type(model),), vars(model)  # type: ignore[attr-defined]
            # Graphs hold one zero in place of each weight, which NumPy would write out at the weight's size.
            if isinstance(part, np.ndarray) and part.size > 1 and not any(part.strides):
                return np.broadcast_to, (np.array(part.flat[0]), part.shape)
            return super().reducer_override(part)

    with store.lock, io.BytesIO() as stream:
        ModelPickler(stream).dump(model)
        return pickle.loads, (stream.getvalue(),)
