"""The data of an `Objective`, whose batches keep the structure that they came in."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mstrain.data.batches import Arrays, Batches, Indexed, Labelled, RawBatch, Stream
from mstrain.data.dataset import Dataset
from mstrain.data.loader import Loader
from mstrain.data.preprocessing import Preprocessor, Rows
from mstrain.data.ragged import Ragged, array_or_ragged, outline
from mstrain.session.fitting.data_checks import blamed, check_loader_labels
from mstrain.session.network.core import Network
from mstrain.session.network.text import is_decoder
from mstrain.session.objectives.batch import Batch
from mstrain.session.objectives.nested import nested_arrays, with_lists_kept
from mstrain.session.training.objective_session import ObjectiveSession
from mstrain.session.training.train_session import TrainSession


def prepared(network: Network, preprocessor: Preprocessor, x: Any, y: Any) -> tuple[Any, Any]:
    """One batch under the model's recorded preprocessing, which applies to an `x` that is one array or frame."""
    if network.padder.has_masks:
        rank = len(network.padder.data_inputs[0].shape) - 1
        x, y = with_lists_kept(x, rank, "x"), with_lists_kept(y, rank, "y")
    x = nested_arrays(x, "x") if isinstance(x, list) else x
    ready, y = preprocessor.batch(() if _is_nested(x) else x, y)
    return x if _is_nested(x) else ready, y


def one_batch(session: TrainSession, preprocessor: Preprocessor, x: Any, y: Any, sample_weight: Any) -> Batch:
    """The arguments of `train_step` or `gradients`, under any loss."""
    has_objective, network = isinstance(session, ObjectiveSession), session.network
    if y is None and isinstance(x, Mapping) and "labels" in x and not has_objective:
        batch = x if sample_weight is None else {**x, "sample_weight": sample_weight}
        stream = Stream([batch], "x", network.inputs.names, (), preprocessor.batch, lambda: is_decoder(network))
        return session.check(*next(stream.epoch()))
    x, y = prepared(network, preprocessor, x, y) if has_objective else preprocessor.batch(x, y)
    return session.check(x, y, sample_weight)


def _is_nested(x: Any) -> bool:
    return isinstance(x, tuple | Mapping)


def gives_batches(network: Network, x: Any, is_stream: Callable[[Any], bool]) -> bool:
    """A tuple holds the parts of the examples. A list of arrays holds batches if they have the rank of the input."""
    data = x.x if isinstance(x, Rows) else x
    if not isinstance(data, list) or not data:
        return not isinstance(data, tuple) and is_stream(data)
    rank = len(network.graph.inputs[0].shape)
    first = data[0][0] if isinstance(data[0], list) and data[0] else None
    return _is_nested(data[0]) or getattr(data[0], "ndim", None) == rank or hasattr(first, "ndim") or is_stream(data)


@dataclass(frozen=True)
class WholeBatches(Stream):
    """A stream whose batches reach the function whole: a third entry is no weight, and no entry need be a label."""

    def _labelled(self, batch: Any, position: int) -> RawBatch:
        is_pair = isinstance(batch, tuple | list) and len(batch) == 2 and not np.isscalar(batch[0])
        x, y = batch if is_pair else (batch, None)
        if np.isscalar(y) or getattr(y, "ndim", None) == 0:
            return super()._labelled(batch, position)  # which refuses single examples
        if isinstance(x, list) and not is_pair:
            x = tuple(x)
        return RawBatch(*self.prepare(x, y))


def stream_of(network: Network, preprocessor: Preprocessor, name: str) -> Stream:
    return WholeBatches(preprocessor.data, name, prepare=functools.partial(prepared, network, preprocessor))


class NestedArrays(Arrays):
    """Arrays in memory, in the tuples and dicts of `x` and `y`."""

    def __init__(self, x: Any, y: Any, metadata: Mapping[str, Any]) -> None:
        leaves, self._structure = jax.tree.flatten((x, y))
        if not leaves:
            raise ValueError("x: expected arrays with a row for each example, got none")
        super().__init__(tuple(leaves), metadata=metadata)

    def take(self, indices: Any, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        return jax.tree.unflatten(self._structure, [leaf[indices] for leaf in self.x])

    def gatherer(self, batch_size: int) -> Callable[[np.ndarray], tuple[Any, Any]]:
        return self.take


def in_memory(network: Network, preprocessor: Preprocessor, y: Any, name: str) -> Dataset:
    x, y, found = preprocessor.whole(y)
    if isinstance(x, Dataset):
        return Labelled(x, nested_arrays(y, "y"), found)
    x = preprocessor.data if _is_nested(preprocessor.data) else x
    return NestedArrays(_examples(network, x, name), _examples(network, y, "y"), found)


def _examples(network: Network, data: Any, place: str) -> Any:
    """Here a list holds examples, where in a batch it holds parts."""
    if isinstance(data, Mapping):
        data = {key: _examples(network, part, f"{place}[{key!r}]") for key, part in data.items()}
    elif isinstance(data, tuple) and not hasattr(data, "_fields"):
        data = tuple(_examples(network, part, f"{place}[{position}]") for position, part in enumerate(data))
    elif isinstance(data, list):
        # Examples that happen to have one length still need their mask.
        is_masked = len(outline(data)) > 1 and network.padder.has_masks
        data = Ragged.of(place, data) if is_masked else array_or_ragged(place, data)
    return nested_arrays(data, place)


def objective_digests(session: TrainSession, batches: Batches) -> tuple[Any, Any]:
    """Those of an objective's code and called models. None for other losses, and for a stream that must run to be read."""
    if not isinstance(session, ObjectiveSession):
        return None, None
    if isinstance(batches, Indexed):
        first = batches.batch(batches.rows()[0])
    elif isinstance(batches, Stream) and isinstance(batches.source, list):
        first = next(batches.epoch())
    else:
        return None, None
    return session.specs.digests(session.check(*first).choices)


def checked(session: ObjectiveSession, batches: Indexed) -> Indexed:
    """Before any step, trace the function on the first and the last batch, and check the ids and labels in memory."""
    is_in_memory, rows = isinstance(batches.dataset, Arrays), batches.rows()
    sample = batches if is_in_memory else dataclasses.replace(batches, dataset=batches.dataset.fitted_to(rows[0]))
    form = session.check(*sample.batch(rows[0])).choices
    composed = session.specs.composed(form)
    checks_labels = any(meter.checks_labels for meter in session.meters)
    in_full = is_in_memory and (checks_labels or any(composed.inputs.hold_ids))
    for others in rows if in_full else rows[1:][-1:]:
        batch = session.check(*sample.batch(others))
        try:
            session.check_measured(batch.labels, session.specs.output_types(batch.types))
        except ValueError as error:
            raise blamed(session, sample, others) or error from None
    if checks_labels and isinstance(sample.dataset, Loader | Labelled):
        check_loader_labels(session, sample.dataset, composed.outputs)
    return batches
