"""A recurrent state that goes from each batch's outputs to the next one's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain import checks
from mstrain.data.ragged import differs_in_length, parts
from mstrain.graph import narrow_dtype
from mstrain.passes.analysis.context import GraphContext
from mstrain.session.network.core import Network
from mstrain.session.objectives.batch import Batch


class StateLink(NamedTuple):
    """One state.

    Attributes:
        shape: With None on the axis of the examples, unless the model takes just one batch size.
        counted_by: The input and the axis that tell how many examples a batch has.
    """

    input: str
    output: str
    shape: tuple[int | None, ...]
    dtype: np.dtype
    counted_by: tuple[str, int]


def state_links(network: Network, carry: Any) -> tuple[StateLink, ...]:
    """The `carry` of `compile`, checked."""
    if carry is None:
        return ()
    graph = network.graph
    checks.instance("carry", carry, Mapping, "a dict from each state's input to its output")
    for kind, names, known in (("input", carry, graph.input_names), ("output", carry.values(), graph.outputs)):
        for name in names:
            if name not in known:
                hint = checks.suggestion(str(name), known)
                raise ValueError(f"carry: the model has no {kind} {name!r}, only {list(known)}.{hint}")
    sizes = GraphContext(network.any_batch or graph).sizes
    data = [name for name in graph.input_names if name not in carry and sizes[name].shape]
    if not data:
        raise ValueError("carry: expected an input that is no state, got all of them")
    places = [(dim, (name, axis)) for name in data for axis, dim in enumerate(sizes[name].shape)]
    links = []
    for spec in (spec for spec in graph.inputs if spec.name in carry):
        dims, shape, output = sizes[spec.name].shape, sizes.shape(spec.name), carry[spec.name]
        if shape.count(None) > 1:
            raise ValueError(
                f"carry: expected a state whose only dynamic axis is the batch, "
                f"but {spec.name!r} has shape {checks.shape_text(spec.shape)}"
            )
        given = shape if sizes[output].dims is None else sizes.shape(output)
        if len(given) != len(shape) or any(None not in pair and pair[0] != pair[1] for pair in zip(given, shape)):
            raise ValueError(
                f"carry: expected an output of the shape of {spec.name!r}, {checks.shape_text(shape)}, "
                f"but {output!r} has {checks.shape_text(given)}"
            )
        batch = dims[shape.index(None)] if None in shape else None
        counted_by = next((place for dim, place in places if dim == batch), (data[0], 0))
        links.append(StateLink(spec.name, output, shape, narrow_dtype(spec.dtype), counted_by))
    return tuple(links)


class CarriedState:
    """Row `i` of a batch goes on from row `i` of the one before, or from zeros if that had none.

    Attributes:
        values: By input, the states after the last step. It is empty before the first.
        data_inputs: The inputs that are no states.
    """

    def __init__(self, network: Network, links: Sequence[StateLink]) -> None:
        self._network, self._links = network, links
        self.values: dict[str, np.ndarray] = {}
        self.data_inputs = tuple(spec for spec in network.graph.inputs if all(spec.name != x.input for x in links))

    def completed(self, x: Any) -> tuple[Any, tuple[str, ...]]:
        """A batch's inputs with zeros for each state that they lack, and the names of those."""
        if not isinstance(x, Mapping):
            given = tuple(x) if isinstance(x, tuple) or self._is_by_input(x) else (x,)
            if len(given) == len(self._network.graph.inputs):
                return given, ()
            x = dict(zip((spec.name for spec in self.data_inputs), self.in_order(given)))
        zeros = {link.input: _zeros(link, x) for link in self._links if link.input not in x and link.counted_by[0] in x}
        return {**x, **zeros}, tuple(zeros)

    def _is_by_input(self, x: Any) -> bool:
        """PyTorch's DataLoader turns a tuple of inputs into a list."""
        return isinstance(x, list) and bool(x) and np.ndim(x[0]) == len(self.data_inputs[0].shape)

    def in_order(self, x: Any) -> tuple[Any, ...]:
        """The values of the `data_inputs`, from an `x` that holds no others."""
        names = [spec.name for spec in self.data_inputs]
        if isinstance(x, Mapping) and set(x) == set(names):
            return tuple(x[name] for name in names)
        given = x if isinstance(x, tuple | Mapping) else (x,)
        if any(map(differs_in_length, parts(given))):
            raise ValueError("x: padding would reach the carried state. Cut the sequences into chunks of one length.")
        if isinstance(given, Mapping) or len(given) != len(names):
            got = list(given) if isinstance(given, Mapping) else len(given)
            raise ValueError(f"x: expected an array for each of {names}, the inputs that are not carried, got {got}")
        return given

    def fed(self, batch: Batch) -> Batch:
        """`batch`, with the states after the last step in place of its zeros."""
        if not batch.carried or not self.values:
            return batch
        inputs = dict(zip(self._network.inputs.names, batch.inputs))
        for name in batch.carried:
            last, state = self.values[name], np.zeros_like(inputs[name])
            shared = tuple(slice(min(sizes)) for sizes in zip(state.shape, last.shape))
            state[shared] = last[shared]
            inputs[name] = state
        arrays = tuple(inputs.values())
        return batch._replace(inputs=arrays, choices=self._network.choices(arrays))

    def advance(self, outputs: Mapping[int, Any]) -> None:
        """Take the states among a step's outputs, which are by position. Any that is not finite would spoil later steps."""
        names = self._network.graph.outputs
        states = {link.input: np.array(outputs[names.index(link.output)], link.dtype) for link in self._links}
        if all(np.isfinite(state).all() for state in states.values()):
            self.values = states


def _zeros(link: StateLink, x: Mapping[str, Any]) -> np.ndarray:
    name, axis = link.counted_by
    # An input that lacks the axis is refused for its shape.
    count = (*checks.numeric(f"input {name!r}", x[name]).shape[axis:], 1)[0]
    return np.zeros([count if size is None else size for size in link.shape], link.dtype)
