"""The train session of an `Objective`."""

from collections.abc import Mapping
from typing import Any

from mstrain.data.batches import as_tuple
from mstrain.graph import TensorType, narrow
from mstrain.session.objectives.base import Arrays
from mstrain.session.objectives.batch import Batch
from mstrain.session.objectives.nested import labels_in, narrowed, nested_arrays
from mstrain.session.training.objective_specs import BatchForm, ObjectiveSpecs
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
        leaves, structure = narrowed(data)
        if not next((len(leaf) for leaf in leaves if leaf.ndim), 0):
            raise ValueError("x: expected arrays with a row for each of one or more examples")
        form: Any = BatchForm(structure, tuple([TensorType(leaf.shape, leaf.dtype) for leaf in leaves]))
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
        return Batch(leaves, labels if self.meters else (), weights, y, form)

    def _labels(self, data: Any) -> Any:
        if (y := labels_in(data, self.network.graph.outputs)) is None:
            reader = "metrics" if self.meters else "class_weight"
            raise ValueError(
                f"{reader}: beside an objective they need labels, which this batch lacks. Pass y, as in fit(x, x) for an "
                "autoencoder; the function then gets (x, y)."
            )
        return self.arrange(y)
