"""The train session of an `Objective`."""

from collections.abc import Mapping
from typing import Any, cast

from mstrain.data.batches import as_tuple
from mstrain.data.ragged import Ragged, parts
from mstrain.graph import narrow
from mstrain.session.network.padding import masks_of
from mstrain.session.objectives.base import Arrays
from mstrain.session.objectives.batch import Batch
from mstrain.session.objectives.label_forms import combined
from mstrain.session.objectives.nested import flattened, labels_in, nested_arrays
from mstrain.session.objectives.padded_labels import real_positions
from mstrain.session.training.objective_specs import ComposedObjective, ObjectiveSpecs
from mstrain.session.training.train_session import TrainSession


class ObjectiveSession(TrainSession):
    """Takes batches of any structure, and keeps the reference model."""

    specs: ObjectiveSpecs
    _specs_type = ObjectiveSpecs

    def close(self) -> None:
        super().close()
        self.specs.reference.release()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        network = self.network
        with network.store.lock:
            before = {name: network.store.values.get(name, tensor) for name, tensor in network.graph.tensors.items()}
            super().set_weights(weights)
            if self.specs.reference.keep_replaced(before):
                self.steps.forget()

    def check(self, x: Any, y: Any, sample_weight: Any = None, class_weight: Any = None) -> Batch:
        data = nested_arrays(x, "x") if y is None else (nested_arrays(x, "x"), nested_arrays(y, "y"))
        leaves, form = flattened(data)
        if not next((len(leaf) for leaf in leaves if leaf.ndim), 0):
            raise ValueError("x: expected arrays with a row for each of one or more examples")
        composed = self.specs.composed(form)
        if any(network.graph is not graph for network, graph in composed.called.values()):
            self.steps.forget()
            composed = self.specs.composed(form)
        if any(composed.inputs.hold_ids):
            composed.inputs.convert(leaves)
        y = self._labels(data) if self.meters or class_weight is not None else None
        labels = tuple([narrow(part, "y") for part in as_tuple(y)])
        weights: Arrays = ()
        if sample_weight is not None or class_weight is not None:
            rows = labels or tuple([leaf for leaf in leaves if leaf.ndim])
            weights = self.specs.objective.weights(rows, composed.outputs, sample_weight, class_weight)
        batch = Batch(leaves, labels if self.meters else (), weights, y, cast(Any, form))
        return self._without_padding(batch, data, composed) if form.padded else batch

    def _without_padding(self, batch: Batch, data: Any, composed: ComposedObjective) -> Batch:
        """Leave out the outputs' positions that are padding in the labels, or without labels in the batch's one list."""
        names, objective = self.network.graph.outputs, self.specs.objective
        labels = labels_in(data, names) if batch.y is None else batch.y
        extents = []
        for name, kind in zip(names, composed.outputs):
            own = labels.get(name) if isinstance(labels, Mapping) else labels
            if isinstance(batch.y, tuple):
                own = batch.y[objective.labels_of(name, len(batch.y))]
            lists = [part for part in parts(data if labels is None else own) if isinstance(part, Ragged)]
            extents.append(self.network.padder.extent_like(name, kind, lists[0]) if len(lists) == 1 else None)
        if not any(extents):
            return batch
        found = (real_positions(extent, composed.trace.shape) for extent in extents if extent)
        if (real := next((each for each in found if each is not None), None)) is not None:
            batch = batch._replace(weights=(combined(batch.weights[0] if batch.weights else None, real),))
        if not self.meters:
            return batch
        return batch._replace(masks=masks_of(extents, composed.form.size), extents=extents)

    def _labels(self, data: Any) -> Any:
        if (y := labels_in(data, self.network.graph.outputs)) is None:
            reader = "metrics" if self.meters else "class_weight"
            raise ValueError(
                f"{reader}: beside an objective they need labels, which this batch lacks. Pass y, as in fit(x, x) for an "
                "autoencoder; the function then gets (x, y)."
            )
        return self.arrange(y)
