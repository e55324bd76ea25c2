"""The optimizer of a stored training step, taken apart from its gradients."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mstrain.formats.model_file import StoredTraining
from mstrain.graph import Graph, Node, TensorType
from mstrain.graph.windows import Ints
from mstrain.ops import OPS
from mstrain.ops.training.optimizers import SLOTS
from mstrain.passes.analysis.roles import dependents
from mstrain.session.optimizers.base import Optimizer, Slot, slot_name
from mstrain.session.step_builder import StepBuilder
from mstrain.session.store import Store, blank

# Positions among the inputs of an optimizer node.
_RATE, _FIRST_STEP, _POWERS = 2, 5, slice(8, 10)


@dataclass(frozen=True)
class StoredOptimizer(Optimizer):
    """The file's optimizer nodes, on gradients from anywhere. A weight without one follows the first node."""

    training: StoredTraining

    @property
    def label(self) -> str:
        return f"the file's {next(iter(self.nodes.values())).op}"

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """The optimizer node of each weight."""
        return {node.inputs[0]: node for node in self.training.step.nodes if node.op in SLOTS}

    @cached_property
    def _from_data(self) -> set[str]:
        return dependents(self.training.step, self.training.step.input_names)

    @cached_property
    def gradients(self) -> dict[str, str]:
        """The gradient of the loss for each weight, before any weight decay that the file adds with ordinary nodes."""
        step, found = self.training.step, {}
        # What a loss that reads weights adds is part of its gradient.
        penalised = not self.nodes.keys().isdisjoint(self.training.loss.tensors)
        for weight, node in self.nodes.items():
            found[weight] = node.inputs[1]
            adder = step.producers.get(found[weight])
            if adder and adder.op in ("Add", "AddN") and not penalised:
                terms = [name for name in adder.inputs if name in self._from_data]
                decay = step.ancestors(set(adder.inputs) - self._from_data)
                if len(terms) == 1 and all(
                    OPS[step.producers[name].op].elementwise for name in decay & step.producers.keys()
                ):
                    found[weight] = terms[0]
        return found

    @cached_property
    def counters(self) -> dict[str, str]:
        """The updates that depend on no data, such as those of Adam's powers."""
        return {name: value for name, value in self.training.step.updates.items() if value not in self._from_data}

    @cached_property
    def backward(self) -> Graph:
        """The stored step without its optimizer. The gradients follow its outputs."""
        step = self.training.step
        own = {*self.counters, *self.nodes, *self.owners}
        updates = {name: value for name, value in step.updates.items() if name not in own}
        return step.replace(outputs=(*step.outputs, *self.gradients.values()), updates=updates).pruned()

    @cached_property
    def owners(self) -> dict[str, str]:
        """The weight that each stored slot pairs with."""
        return {name: weight for weight in self.nodes for name in self._slots_of(weight).values()}

    @cached_property
    def scalars(self) -> list[str]:
        """The stored variables that the nodes share: rates, betas and powers."""
        step = self.training.step
        shared = (name for node in self.nodes.values() for name in node.inputs[_RATE:] if name not in self.owners)
        return sorted(step.ancestors([*shared, *self.counters]) & step.variables)

    def _node_for(self, weight: str) -> Node:
        return self.nodes.get(weight) or next(iter(self.nodes.values()))

    def _slots_of(self, weight: str) -> dict[int, str]:
        node = self._node_for(weight)
        positions = (position for position in SLOTS[node.op] if node.input(position))
        return {at: node.inputs[at] if weight in self.nodes else slot_name(f"slot{at}", weight) for at in positions}

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        for weight in weights:
            for position, name in self._slots_of(weight).items():
                shape = store.shape(name if name in store.values else weight)
                yield Slot(name, blank(shape) + 1 if position == _FIRST_STEP else blank(shape), weight)
        powers = self.training.step.ancestors(name for node in self.nodes.values() for name in node.inputs[_POWERS])
        for name in self.scalars:
            yield Slot(
                name, np.ones_like(store.read(name)) if name in powers and name in self.counters else store.read(name)
            )

    def rate_variables(self) -> list[str]:
        rates = list(dict.fromkeys(node.inputs[_RATE] for node in self.nodes.values()))
        return rates if set(rates) <= set(self.scalars) else []

    def update(self, step: StepBuilder, gradients: Mapping[str, str], perms: Mapping[str, Ints]) -> dict[str, str]:
        source = self.training.step
        shared: dict[str, str] = {}

        def copy(name: str, own: dict[str, str]) -> str:
            """The value `name` of the stored step, computed in `step`. `own` holds the values of one weight."""
            if not name or name in own or name in shared:
                return own.get(name) or shared.get(name, "")
            if name in source.tensors:
                tensor = source.tensors[name]
                is_variable = name in source.variables
                shared[name] = (
                    step.variable(name, TensorType.of(tensor)) if is_variable else step.constant(tensor, name)
                )
                return shared[name]
            node = source.producers[name]
            inputs = [copy(value, own) for value in node.inputs]
            results = step.add_many(node.op, len(node.outputs), *inputs, name=node.name, **node.attrs)
            (shared if own.keys().isdisjoint(node.inputs) else own).update(zip(node.outputs, results))
            return copy(name, own)

        updates = {copy(name, {}): copy(value, {}) for name, value in self.counters.items()}
        for weight, gradient in gradients.items():
            node = self._node_for(weight)
            own = {node.inputs[0]: weight, self.gradients[node.inputs[0]]: gradient}
            for position, name in self._slots_of(weight).items():
                kind = (
                    TensorType.of(source.tensors[name])
                    if name in source.tensors and name not in perms
                    else step.types[weight]
                )
                own[node.inputs[position]] = step.variable(name, kind)
            changed = [own[name] for name in (node.inputs[0], *(node.inputs[at] for at in self._slots_of(weight)))]
            updates.update(zip(changed, (copy(name, own) for name in node.outputs)))
        return updates
