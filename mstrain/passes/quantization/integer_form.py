"""A quantised graph as integer kernels run it. The writers of all formats with such kernels start from this form."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from mstrain.graph import Builder, Graph, Node, Quantized, Stored
from mstrain.ops import OPS
from mstrain.ops.registry import value_inputs
from mstrain.passes.analysis.weight_axes import output_axis
from mstrain.passes.quantization import grids as rules
from mstrain.passes.quantization import operands
from mstrain.passes.quantization.grids import Grid, grid_of, grid_of_tensor, has_fixed_grids
from mstrain.passes.quantization.integer_kernels import IntegerKernels, NoKernel
from mstrain.passes.quantization.interface import input_grid, output_grid
from mstrain.passes.quantization.rearranging import stored_value

_NO_FLOATS = ((bool,), (np.int32,))


@dataclass(frozen=True)
class IntegerForm:
    """A graph without its roundings, and the grid of each value that a file holds as levels.

    The graph is typed as floats throughout, inputs and outputs included. A `Convert` stands wherever a value goes to
    levels, to floats or to another grid. Of any other node, all float operands and results are levels, or none is.

    Attributes:
        grids: Those of inputs and computed values. A stored operand of a node on levels is a `Quantized`.
        floats: The nodes that compute in floats on the data of a quantised graph, each with the reason.
        weight_error: The largest change of a weight that the format could not take as it was.
        inside: The form of each subgraph of `graph`. Its inputs and outputs are floats.
    """

    graph: Graph
    grids: Mapping[str, Grid]
    floats: Mapping[Node, str]
    weight_error: float
    inside: Mapping[Graph, "IntegerForm"]

    def on_levels(self, node: Node) -> bool:
        """Whether a node runs on an integer kernel."""
        return node.op != "Convert" and any(name in self.grids for name in (*value_inputs(node), *node.outputs))


def op_names(nodes: Iterable[Node]) -> tuple[str, ...]:
    """What a report calls the op of each node. An activation goes by its kind, as in "HardSigmoid"."""
    return tuple(node.attrs["kind"].title().replace("_", "") if node.op == "Activation" else node.op for node in nodes)


def integer_form(graph: Graph, kernels: IntegerKernels) -> IntegerForm:
    """Give each rounded value its grid, and run on levels each node that has grids all round and a kernel.

        FakeQuantize(x) -> Conv -> Relu -> FakeQuantize -> Erf -> FakeQuantize
        Convert(x) -> Conv -> Relu -> Convert -> Erf -> Convert

    A rounding reaches back through views and clamps, so the results of Conv and Relu have one grid here. Where the graph
    breaks a rule of the kernels, a Convert mends that. Inputs and outputs keep their names, types and grids.
    """
    return _Former(graph, kernels).form()


def _first_floats(graph: Graph) -> set[str]:
    """The float inputs, the casts of other inputs to floats, and the rows that are looked up in float tables."""
    tables = {name for name, tensor in graph.tensors.items() if tensor.dtype.kind == "f"}
    lookups = (node for node in graph.nodes if node.op == "Gather" and node.inputs[1] not in graph.tensors)
    rows = {node.outputs[0] for node in lookups if node.inputs[0] in tables}
    casts = (node for node in graph.nodes if node.op == "Cast" and np.dtype(node.attrs["dtype"]).kind == "f")
    cast = {node.outputs[0] for node in casts if rules.origin(graph, node.inputs[0]) in graph.input_names}
    return rows | cast | {spec.name for spec in graph.inputs if np.dtype(spec.dtype).kind == "f"}


class _Former:
    def __init__(self, source: Graph, kernels: IntegerKernels) -> None:
        self.source, self.kernels, self.builder = source, kernels, Builder.rewriting(source)
        self.roundings = {node: grid for node in source.nodes if (grid := self._rounding(node))}
        self.wanted = self._wanted_grids()
        self.before_rounding = source.ancestors(node.outputs[0] for node in self.roundings)
        self.grids: dict[str, Grid] = {}
        self.floats: dict[str, str] = {}
        self.has_grids = has_fixed_grids(source)
        self.data = _first_floats(source) if self.has_grids else set()
        self.inside: dict[Graph, IntegerForm] = {}
        self.weight_error = 0.0
        self.aliases: dict[str, str] = {}
        self.converted: dict[tuple[str, Grid | None], str] = {}
        self.stored_for: dict[str, str] = {}

    def _rounding(self, node: Node) -> Grid | None:
        return self.kernels.held(grid_of(self.source, node)) if self.kernels.absorbs(self.source, node) else None

    def _wanted_grids(self) -> dict[str, Grid]:
        """The grid to which each value is rounded before anything but views and clamps reads it."""
        source, wanted = self.source, dict[str, Grid]()

        def request(reader: Node) -> Grid | None:
            if rules.is_view(reader) or rules.clamp_bounds(source, reader):
                grids = {wanted.get(name) for name in reader.outputs if name}
                return grids.pop() if len(grids) == 1 else None
            return self.roundings.get(reader)

        for name in reversed(source.producers):
            requests = {request(reader) for reader in source.readers(name) if not OPS[reader.op].shape_only}
            if len(requests) == 1 and name not in source.results and (grid := requests.pop()):
                wanted[name] = grid
        return wanted

    def form(self) -> IntegerForm:
        source = self.source
        for name in source.input_names:
            if (grid := input_grid(source, name)) and self.kernels.held(grid):
                self.grids[name] = grid
        for node in source.nodes:
            self._place(node)
        names = self._names()
        inputs = (spec._replace(dtype=Quantized.dtype) if spec.name in self.grids else spec for spec in source.inputs)
        nodes = tuple(node.renamed(names) for node in self.builder.nodes)
        graph = source.replace(nodes=nodes, inputs=tuple(inputs), tensors=self.builder.tensors, types={}).pruned()
        graph = self._with_weight_names(graph)
        grids = {names.get(name, name): grid for name, grid in self.grids.items()}
        reasons = {names.get(name, name): reason for name, reason in self.floats.items()}
        floats = {node: reasons[node.output(0)] for node in graph.nodes if node.output(0) in reasons}
        for inner in self.inside.values():
            floats |= inner.floats
        error = max([self.weight_error, *(inner.weight_error for inner in self.inside.values())])
        return IntegerForm(graph, grids, floats, error, self.inside)

    def _names(self) -> dict[str, str]:
        """Append what the outputs need. Each takes its name from the source, as does a value whose rounding is gone."""
        source, builder, names = self.source, self.builder, dict[str, str]()
        for name in dict.fromkeys((*source.outputs, *source.updates.values())):
            grid = output_grid(source, name)
            value = self._on(name, grid if self.kernels.held(grid) else None)
            if value == name:
                continue
            if value in names or value in source.results or value in source.input_names or value in builder.tensors:
                value = self._made(builder.add("Identity", value), self.grids.get(value))
            names[value] = name
            names.setdefault(name, builder.fresh(name))
        for name, value in self.aliases.items():
            if name not in source.results and value in source.producers and value not in source.results:
                names.setdefault(value, name)
        return names

    def _with_weight_names(self, graph: Graph) -> Graph:
        """A tensor that was made of a stored one takes its name, if nothing else reads that."""
        names = {new: old for old, new in self.stored_for.items() if old not in graph.tensors and new in graph.tensors}
        variables = graph.variables | {new for new, old in names.items() if old in self.source.variables}
        return graph.replace(variables=variables).renamed(names) if names else graph

    def _made(self, name: str, grid: Grid | None) -> str:
        if grid:
            self.grids[name] = grid
        return name

    def _value(self, name: str) -> str:
        return self.aliases.get(name, name)

    def _on(self, name: str, grid: Grid | None) -> str:
        """A value of the source as levels of `grid`, or as floats."""
        value = self._value(name)
        if self.grids.get(value) == grid:
            return value
        if (name, grid) not in self.converted:
            self.converted[name, grid] = self._made(self.builder.add("Convert", value, name=value), grid)
        return self.converted[name, grid]

    def _stored(self, name: str) -> Stored | None:
        value = self._value(name)
        return self.builder.tensors[value] if value in self.builder.tensors else stored_value(self.source, value)

    def _store(self, name: str, tensor: Quantized) -> str:
        value = self._value(name)
        if self.builder.tensors.get(value) is tensor:
            return value
        stored = self.builder.constant(tensor, value)
        if (base := rules.origin(self.source, value)) in self.source.tensors:
            self.stored_for.setdefault(base, stored)
        return stored

    def _place(self, node: Node) -> None:
        if grid := self.roundings.get(node):
            tensor, x = self._stored(node.inputs[0]), node.inputs[0]
            self.aliases[node.outputs[0]] = self._on(x, grid) if tensor is None else self._store(x, grid.store(tensor))
            return
        if node.op == "Identity":
            self.aliases[node.outputs[0]] = self._value(node.inputs[0])
            return
        if OPS[node.op].shape_only and not node.subgraphs:
            return self.builder.append(node.renamed(self.aliases))
        has_levels = any(self._value(name) in self.grids for name in node.reads)
        is_on_data = has_levels or any(self._value(name) in self.data for name in node.reads)
        if is_on_data and OPS[node.op].dtypes not in _NO_FLOATS:
            self.data.update(node.outputs)
        try:
            if has_levels or (node.op == "Gather" and node.outputs[0] in self.before_rounding):
                return self._place_on_levels(node)
        except NoKernel as reason:
            if not rules.moves_levels(node):
                self.floats[node.output(0)] = str(reason)
        else:
            computes = not (OPS[node.op].selects or OPS[node.op].quantizes)
            if (self.has_grids and OPS[node.op].product) or (is_on_data and computes):
                self.floats[node.output(0)] = "its input has no grid"
        node = node.renamed({name: self._on(name, None) for name in node.reads})
        self.builder.append(node.with_subgraphs(self._inner))

    def _inner(self, subgraph: Graph) -> Graph:
        form = integer_form(subgraph, self.kernels)
        self.inside[form.graph] = form
        return form.graph

    def _place_on_levels(self, node: Node) -> None:
        kernels, names = self.kernels, value_inputs(node)
        stored = {name: tensor for name in names if (tensor := self._stored(name)) is not None}
        given = {name: kernels.held(self.grids.get(self._value(name))) for name in names if name not in stored}
        first = next(iter(given.values())) if given else kernels.held(grid_of_tensor(stored.get(node.inputs[0])))
        if first is None or None in given.values() or node.subgraphs:
            raise NoKernel("it has an operand without a grid")
        result = self._result_grid(node, first, given)
        like = result or first
        if any(grid and grid.dtype.itemsize != like.dtype.itemsize for grid in (first, *given.values())):
            raise NoKernel("its grids have different numbers of bits")
        runs = kernels.runs(node, like.dtype)
        if (
            result == first
            and (kernels.drops_implied_clamps or not runs)
            and rules.is_implied(self.source, node, first)
        ):
            self.aliases[node.outputs[0]] = self._on(node.inputs[0], first)
            return
        if not (runs or (OPS[node.op].selects and OPS[node.op].elementwise and len(names) == 1 and result)):
            raise NoKernel(f"the format has no {like.dtype} kernel for it")
        keeps = kernels.keeps_grid(node)
        inputs = {name: like if keeps else grid.as_type(like.dtype) for name, grid in given.items() if grid}
        if OPS[node.op].product and stored:
            tensors = self._layer_operands(node, stored, inputs)
        else:
            tensors = {name: kernels.constant(node, tensor, like, inputs.values()) for name, tensor in stored.items()}
        renamed = {name: self._on(name, grid) for name, grid in inputs.items()}
        renamed |= {name: self._store(name, tensor) for name, tensor in tensors.items()}
        self.builder.append(
            node.renamed({name: self._on(name, None) for name in node.reads if name not in names} | renamed)
        )
        for name in filter(None, node.outputs):
            self._made(name, result)

    def _result_grid(self, node: Node, first: Grid, given: Mapping[str, Grid | None]) -> Grid | None:
        """The grid that the node's kernel gives, or None if its result is no float."""
        if OPS[node.op].dtypes in _NO_FLOATS:
            return None
        outputs = list(filter(None, node.outputs))
        wanted = {self.wanted.get(name) for name in outputs}
        grid = wanted.pop() if len(wanted) == 1 else None
        is_alone = len(value_inputs(node)) == 1
        if rules.is_view(node) or (grid is None and rules.moves_levels(node) and self._is_uniform(node, first, given)):
            grid = None if self.before_rounding.isdisjoint(outputs) else first
        if grid is None:
            raise NoKernel("its result has no grid")
        if is_alone and self.kernels.keeps_grid(node):
            return first
        return self.kernels.fixed_grid(node, grid) or grid

    def _is_uniform(self, node: Node, grid: Grid, given: Mapping[str, Grid | None]) -> bool:
        """Whether all operands lie on `grid`, the stored ones included."""
        stored = (self._stored(name) for name in value_inputs(node) if name not in given)
        others = (np.asarray(each) for each in stored if self.kernels.held(grid_of_tensor(each)) != grid)
        return set(given.values()) <= {grid} and all(np.array_equal(grid.store(each), each) for each in others)

    def _layer_operands(self, node: Node, stored: Mapping[str, Stored], inputs: Mapping[str, Grid]) -> dict:
        """The weight and the bias of a product."""
        position = int(node.inputs[0] not in stored)
        name, bias = node.inputs[position], node.input(2)
        weight, operand = stored.get(name), inputs.get(node.input(1 - position))
        if operand is None or (bias and bias not in stored):
            raise NoKernel("it has no single input")
        if not isinstance(weight, Quantized) or not weight.is_per_channel or weight.values.dtype.itemsize != 1:
            raise NoKernel("its weight is not quantised to 8 bits for each channel")
        fitted = self.kernels.weight(weight.unpacked(), output_axis(node, position, weight.ndim), operand)
        tensors: dict[str, Quantized | None] = {name: fitted}
        if bias:
            tensors[bias] = operands.quantized_bias(stored[bias], operand, fitted)
            if tensors[bias] is None:
                raise NoKernel("its bias does not fit the scale of its sums")
        if fitted is not weight:
            self.weight_error = max(self.weight_error, float(np.abs(fitted.expand() - weight.expand()).max(initial=0)))
        return tensors
