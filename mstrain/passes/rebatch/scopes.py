"""Rebatching one graph at known shapes, and the branches and loops inside it."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node, TensorType
from mstrain.ops import attributes
from mstrain.passes.analysis.trials import resolved_in, with_every_value
from mstrain.passes.rebatch.proof import Place, Plan, Proof, Setting
from mstrain.passes.rebatch.rewrite import BatchWriter

Places = Sequence[Place | None]

_DEEPEST = 3
"""Each level of subgraphs is proved a few times over, so deeper ones keep their batch size."""


class Scope:
    """A graph, with the type of each of its values for inputs of the given shapes."""

    def __init__(self, graph: Graph, shapes: Sequence[Sequence[int]], setting: Setting) -> None:
        self.graph, self.setting = graph, setting
        live = graph.pruned()
        typed = with_every_value(live, shapes)
        self._known = {
            node: None if all(name in typed.tensors for name in node.outputs if name) else resolved_in(typed, node)
            for node in live.nodes
        }
        self.typed = typed.replace(nodes=tuple(filter(None, self._known.values())), outputs=graph.outputs)

    def prove(self, inputs: Places, accepts: Callable[[Proof, str, Place], bool]) -> Proof:
        proof = Proof(self.typed, self.setting, functools.partial(_plan_control, self.setting))
        given = {name: place for name, place in zip(self.graph.input_names, inputs) if place}
        proof.solve(given, functools.partial(accepts, proof))
        return proof

    def rewritten(self, proof: Proof, outputs: Places = ()) -> Graph:
        """The graph for any batch size. Each output that has a place in `outputs` gets the examples there."""
        writer = BatchWriter(self.graph, proof)
        for node, known in self._known.items():
            writer.write(node, known)
        names = list(self.graph.outputs)
        for index, place in enumerate(outputs):
            if place and not proof.can_repeat(names[index], place):
                raise ModelError(f"the subgraph's output {names[index]!r} differs from example to example")
            names[index] = writer.repeated(names[index], place) if place else names[index]
        graph = self.graph.replace(nodes=tuple(writer.nodes), tensors=writer.tensors, outputs=tuple(names)).pruned()
        unread = {name: self.graph.tensors[name] for name in self.graph.variables}
        return graph.replace(tensors={**graph.tensors, **unread}, variables=self.graph.variables)


class _Subgraph:
    """A subgraph on operands of given types. The constant ones are folded into it, since its shapes may need them."""

    def __init__(
        self, graph: Graph, kinds: Sequence[TensorType], constants: Mapping[int, np.ndarray], setting: Setting
    ) -> None:
        self._inputs = graph.inputs
        self._open = [position for position in range(len(kinds)) if position not in constants]
        self._folded = {graph.input_names[position]: value for position, value in constants.items()}
        specs = tuple(graph.inputs[position]._replace(dtype=kinds[position].dtype) for position in self._open)
        closed = graph.replace(inputs=specs, tensors={**graph.tensors, **self._folded})
        self._scope = Scope(closed, [kinds[position].shape for position in self._open], setting)

    def prove(self, inputs: Places, outputs: Places = ()) -> list[Place | None]:
        """The place of each output, which for a batched one is that in `outputs` if it has one there."""
        names = self._scope.graph.outputs
        wanted = {name: place for name, place in zip(names, outputs) if place}
        self._places = inputs
        self._proof = self._scope.prove(
            [inputs[i] for i in self._open], lambda _, x, place: wanted.get(x, place) == place
        )
        return [self._proof.places.get(name) for name in names]

    def rewritten(self, outputs: Places = ()) -> Graph:
        if any(have and want and have != want for have, want in zip(self.prove(self._places, outputs), outputs)):
            raise ModelError("a subgraph gives one value as two outputs with different batch axes")
        graph = self._scope.rewritten(self._proof, outputs)
        specs = tuple(
            spec._replace(shape=(None,) * len(spec.shape)) if place else spec
            for spec, place in zip(self._inputs, self._places)
        )
        return graph.replace(inputs=specs, tensors={k: v for k, v in graph.tensors.items() if k not in self._folded})


def _plan_control(setting: Setting, proof: Proof, node: Node) -> Plan:
    planners = {"If": _plan_branch, "While": _plan_loop, "Scan": _plan_loop}
    try:
        if node.op not in planners or setting.depth == _DEEPEST:
            raise ModelError("its subgraphs cannot be followed")
        places = [proof.options[name][0] if name in proof.options else None for name in node.inputs]
        return planners[node.op](node, proof, places, setting._replace(depth=setting.depth + 1))
    except ModelError as error:
        raise ModelError(f"{node}: {error}") from error


def _constants(proof: Proof, names: Sequence[str], start: int = 0) -> dict[int, np.ndarray]:
    return {
        i: value for i, name in enumerate(names) if i >= start and (value := proof.graph.constant(name)) is not None
    }


def _plan_branch(node: Node, proof: Proof, places: list[Place | None], setting: Setting) -> Plan:
    if places[0]:
        raise ModelError("its condition depends on the examples")
    keys = ["then_branch", "else_branch"]
    taken = keys
    if setting.static and (condition := proof.graph.constant(node.inputs[0])) is not None:
        taken = [keys[not condition.any()]]
    kinds, constants = [proof.graph.types[name] for name in node.inputs[1:]], _constants(proof, node.inputs[1:])
    branches = [_Subgraph(node.attrs[key], kinds, constants, setting) for key in taken]
    outputs = [next(filter(None, found), None) for found in zip(*(branch.prove(places[1:]) for branch in branches))]
    graphs = [branch.rewritten(outputs) for branch in branches]
    return Plan(tuple(places), tuple(outputs), dict(zip(keys, graphs * 2)))


def _plan_loop(node: Node, proof: Proof, places: list[Place | None], setting: Setting) -> Plan:
    carried, sequences = attributes(node)["carried"], attributes(node).get("sequences", 0)
    kinds, inner = [proof.graph.types[name] for name in node.inputs], list(places)
    for position in range(carried, carried + sequences):
        kinds[position] = kinds[position]._replace(shape=kinds[position].shape[1:])
        if place := places[position]:
            if place.axis == 0:
                raise ModelError("it loops over the examples")
            inner[position] = place._replace(axis=place.axis - 1)
    for position, name in enumerate(node.inputs[:carried] if setting.batch > 1 else ()):
        # Inside the body, nothing shows that a state of zeros has one row for each of the file's examples.
        rows = (Place(axis) for axis, size in enumerate(proof.shape(name)) if size == setting.batch)
        inner[position] = places[position] or next((row for row in rows if proof.can_repeat(name, row)), None)
    constants = _constants(proof, node.inputs, carried + sequences)
    body = _Subgraph(node.attrs["body"], kinds, constants, setting)
    # A state that starts the same for all examples may come to depend on them.
    while True:
        found = body.prove(inner, inner[:carried])
        state = [given or place for given, place in zip(inner[:carried], found)]
        if state == inner[:carried]:
            break
        inner[:carried] = state
    subgraphs = {"body": body.rewritten(state)}
    if node.op == "While":
        condition = _Subgraph(node.attrs["condition"], kinds, constants, setting)
        if any(condition.prove(inner)):
            raise ModelError("its condition depends on the examples")
        subgraphs["condition"] = condition.rewritten()
    stacked = [place and place._replace(axis=place.axis + 1) for place in found[carried:]]
    return Plan((*state, *places[carried:]), (*state, *stacked), subgraphs)
