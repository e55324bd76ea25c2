"""An objective's batches: arrays in tuples and dicts of any depth."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mstrain.data.dataset import LABEL_NAMES
from mstrain.data.ragged import Ragged, array_or_ragged, outline
from mstrain.graph import TensorType, narrow


def nested_arrays(data: Any, place: str) -> Any:
    """`data` with NumPy or `Ragged` arrays for leaves, and tuples for the lists that PyTorch's DataLoader makes of them."""
    if data is None:
        return None
    if isinstance(data, Mapping):
        # JAX would sort the keys of a plain dict.
        return OrderedDict((key, nested_arrays(part, f"{place}[{key!r}]")) for key, part in data.items())
    if isinstance(data, tuple) or _holds_parts(data):
        parts = [nested_arrays(part, f"{place}[{position}]") for position, part in enumerate(data)]
        return type(data)(*parts) if hasattr(data, "_fields") else tuple(parts)
    return data if type(data) is np.ndarray and data.dtype.kind in "biuf" else array_or_ragged(place, data)


def with_lists_kept(data: Any, rank: int, place: str) -> Any:
    """`data` with a `Ragged` for each list of examples of this `rank`, which need their mask even at one length."""
    if isinstance(data, Mapping):
        return {key: with_lists_kept(part, rank, f"{place}[{key!r}]") for key, part in data.items()}
    if isinstance(data, tuple) and not hasattr(data, "_fields"):
        return tuple(with_lists_kept(part, rank, f"{place}[{position}]") for position, part in enumerate(data))
    # A list of PyTorch's tensors is what its DataLoader makes of a tuple.
    is_examples = isinstance(data, list) and all(isinstance(item, list | np.ndarray) for item in data)
    return Ragged.of(place, data) if is_examples and len(outline(data)) == rank + 1 else data


def _holds_parts(data: Any) -> bool:
    """Whether a list holds the parts of a batch. One of numbers, or of arrays that differ in length, holds examples."""
    if not isinstance(data, list) or not data:
        return False
    if any(isinstance(item, Mapping | tuple) or _holds_parts(item) for item in data):
        return True
    return all(getattr(item, "ndim", 0) for item in data) and len({len(item) for item in data}) == 1


class BatchForm(NamedTuple):
    """What an objective is traced for. A micro-batch has its batch's form.

    Attributes:
        leaves: The types of the arrays in the `structure`, and then of the examples' sizes in each padded one.
        padded: The positions of the arrays that are padded.
    """

    structure: Any
    leaves: tuple[TensorType, ...]
    padded: tuple[int, ...]

    @property
    def size(self) -> int:
        return next(kind.shape[0] for kind in self.leaves if kind.shape)


def flattened(batch: Any) -> tuple[tuple[np.ndarray, ...], BatchForm]:
    """The leaves of `nested_arrays` in the types that steps compute in, and their form."""
    given, structure = jax.tree.flatten(batch)
    padded = tuple([position for position, leaf in enumerate(given) if isinstance(leaf, Ragged)])
    leaves = [narrow(leaf, "batch") for leaf in given] + [given[at].shapes.astype(np.int32) for at in padded]
    return tuple(leaves), BatchForm(structure, tuple([TensorType(leaf.shape, leaf.dtype) for leaf in leaves]), padded)


def leaf_names(form: BatchForm) -> tuple[str, ...]:
    """How the function spells each leaf, such as "batch[0]['ids']"."""
    structure = form.structure
    paths = jax.tree.leaves_with_path(jax.tree.unflatten(structure, range(structure.num_leaves)))
    names = [f"batch{jax.tree_util.keystr(path)}" for path, _ in paths]
    return (*(f"<{name}>" for name in names), *(f"<sizes of {names[position]}>" for position in form.padded))


def labels_in(batch: Any, outputs: Collection[str]) -> Any:
    """A tuple's second entry, or a dict's entries with a label's or the outputs' names. None if there are none."""
    if isinstance(batch, tuple):
        return batch[1] if len(batch) > 1 else None
    if not isinstance(batch, Mapping):
        return None
    named = [name for name in LABEL_NAMES if name in batch]
    return batch[named[0]] if len(named) == 1 else {name: batch[name] for name in outputs if name in batch} or None
