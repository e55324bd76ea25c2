"""The optimizer of a stored training step, separated from the nodes that compute its gradients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mstrain.formats.model_file import StoredTraining
from mstrain.graph import Graph, Node, TensorType
from mstrain.ops import OPS
from mstrain.ops.registry import named_inputs, state_inputs
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.patterns import RESHAPES, Apply, Capture, Matcher, Number, squared
from mstrain.session.optimizers.base import BaseOptimizer, PendingUpdate, Slot, slot_name
from mstrain.session.optimizers.parts import NORM_EPSILON, ClipByNorm
from mstrain.session.store import Store, blank

_NORM = Apply("Sqrt", Capture("sum")) + float(np.float32(NORM_EPSILON))
_CLIPPED = Capture("gradient") * Apply("Minimum", Number("limit") / _NORM, 1.0).named("scale")
_SUM_OF_SQUARES = Apply("Reduce", squared(Capture("root")), kind="sum") | squared(Capture("root"))


@dataclass(frozen=True)
class StoredOptimizer(BaseOptimizer):
    """The file's optimizer nodes, applied to any gradients. A weight that has no node is updated like the first."""

    training: StoredTraining

    @property
    def label(self) -> str:
        return f"the file's {next(iter(self.nodes.values())).op}"

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """The optimizer node of each weight."""
        return {named_inputs(node)["weight"]: node for node in self.training.step.nodes if OPS[node.op].is_optimizer}

    @cached_property
    def _from_data(self) -> set[str]:
        return dependents(self.training.step, self.training.step.input_names)

    @cached_property
    def _undecayed(self) -> dict[str, str]:
        """What each weight's node takes as its gradient, before any weight decay that the file adds with other nodes."""
        step, found = self.training.step, {}
        # If the loss itself reads the weights, their penalty is part of its gradient.
        penalised = not self.nodes.keys().isdisjoint(self.training.loss.tensors)
        for weight, node in self.nodes.items():
            found[weight] = named_inputs(node)["gradient"]
            adder = step.producers.get(found[weight])
            if adder and adder.op in ("Add", "AddN") and not penalised:
                terms = [name for name in adder.inputs if name in self._from_data]
                decay = step.ancestors(set(adder.inputs) - self._from_data)
                is_elementwise = all(OPS[step.producers[name].op].elementwise for name in decay & step.producers.keys())
                if len(terms) == 1 and is_elementwise:
                    found[weight] = terms[0]
        return found

    @cached_property
    def _clipping(self) -> tuple[float, dict[str, str]] | None:
        """If those are clipped as `clip_norm` is exported, its limit, and each weight's gradient before it."""
        matcher, scalings = Matcher(self.training.step), {}
        for weight, clipped in self._undecayed.items():
            if not (match := matcher.match(_CLIPPED, clipped)):
                return None
            scalings[weight] = match
        first = next(iter(scalings.values()))
        if any(match["scale"] != first["scale"] for match in scalings.values()):
            return None
        gradients = {weight: match["gradient"] for weight, match in scalings.items()}
        measured, wanted = (
            sorted(_unmoved(matcher, name) for name in names)
            for names in (_squared(matcher, first["sum"]), gradients.values())
        )
        return (first["limit"], gradients) if measured == wanted else None

    @property
    def gradients(self) -> dict[str, str]:
        """The gradient of the loss for each weight."""
        return self._clipping[1] if self._clipping else self._undecayed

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
        scalars = (name for node in self.nodes.values() for name in _inputs(node, OPS[node.op].scalars))
        shared = (name for name in scalars if name not in self.owners)
        return sorted(step.ancestors([*shared, *self.counters]) & step.variables)

    def _node_for(self, weight: str) -> Node:
        return self.nodes.get(weight) or next(iter(self.nodes.values()))

    def _slots_of(self, weight: str) -> dict[str, str]:
        """The variables of a weight's own state, by the name of the node's input."""
        node = self._node_for(weight)
        slots = {role: name for role, name in state_inputs(node).items() if role != "weight"}
        if weight in self.nodes:
            return slots
        # Checkpoints know these by the input's position.
        return {role: slot_name(f"slot{OPS[node.op].input_names.index(role)}", weight) for role in slots}

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        for weight in weights:
            for role, name in self._slots_of(weight).items():
                zeros = blank(store.shape(name if name in store.values else weight))
                yield Slot(name, zeros + 1 if role == "first" else zeros, weight)
        powers = [name for node in self.nodes.values() for name in _inputs(node, ("power1", "power2"))]
        restarted = self.training.step.ancestors(powers) & self.counters.keys()
        for name in self.scalars:
            yield Slot(name, np.ones_like(store.read(name)) if name in restarted else store.read(name))

    def rate_variables(self) -> list[str]:
        rates = list(dict.fromkeys(named_inputs(node)["rate"] for node in self.nodes.values()))
        return rates if set(rates) <= set(self.scalars) else []

    def apply(self, update: PendingUpdate) -> None:
        builder, source = update.builder, self.training.step
        shared = {"": ""}
        if self._clipping:
            ClipByNorm(self._clipping[0]).apply(update)

        def copy(name: str, own: dict[str, str]) -> str:
            """Append what computes a value of the stored step. `own` holds the copies that belong to one weight."""
            if name in own:
                return own[name]
            if name in shared:
                return shared[name]
            if name in source.variables:
                shared[name] = builder.declare(name, TensorType.of(source.tensors[name]))
            elif name in source.tensors:
                shared[name] = builder.constant(source.tensors[name], name)
            else:
                node = source.producers[name]
                inputs = [copy(value, own) for value in node.inputs]
                results = builder.add_many(node.op, len(node.outputs), *inputs, name=node.name, **node.attrs)
                copies = shared if own.keys().isdisjoint(node.inputs) else own
                copies.update(zip(node.outputs, results))
            return copy(name, own)

        update.next_values |= {copy(name, {}): copy(value, {}) for name, value in self.counters.items()}
        for weight, gradient in update.gradients.items():
            node = self._node_for(weight)
            state = state_inputs(node)
            own = {state["weight"]: weight, self._undecayed[state["weight"]]: gradient}
            for role, name in self._slots_of(weight).items():
                if name in source.tensors and name not in update.perms:
                    own[state[role]] = builder.declare(name, TensorType.of(source.tensors[name]))
                else:
                    own[state[role]] = update.variable_like(weight, name)
            for old, new in zip(state.values(), node.outputs):
                update.next_values[own[old]] = copy(new, own)


def _inputs(node: Node, roles: Sequence[str]) -> list[str]:
    return [name for role, name in named_inputs(node).items() if role in roles]


def _squared(matcher: Matcher, total: str) -> Iterator[str]:
    """The values whose squares add up to `total`. Any other term stands as an empty name."""
    terms = [total]
    while terms:
        term = _unmoved(matcher, terms.pop())
        if (node := matcher.producers.get(term)) and node.op == "Add":
            terms += node.inputs
        elif matcher.number(term) != 0:
            match = matcher.match(_SUM_OF_SQUARES, term)
            yield match["root"] if match else ""


def _unmoved(matcher: Matcher, name: str) -> str:
    """The value that `name` is a reshape or a transpose of, or itself."""
    while (node := matcher.producers.get(name)) and node.op in (*RESHAPES, "Transpose"):
        name = node.inputs[0]
    return name
