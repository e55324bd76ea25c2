"""Where stored tensors stand in a graph, and what they flow into."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.ops import OPS
from mstrain.ops.registry import contents_read, inputs_read, value_inputs
from mstrain.passes.analysis.weight_axes import has_one_output

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Reciprocal"}


def dependents(graph: Graph, names: Iterable[str]) -> set[str]:
    """`names` and every value that depends on their contents, not merely on their shapes or types."""
    return graph.descendants(names, contents_read)


def operands(node: Node, subgraph: Graph) -> dict[str, str]:
    """The input of `node` that each input of its `subgraph` stands for, or starts from."""
    return dict(zip(subgraph.input_names[::-1], node.inputs[::-1]))


def running_statistics(graph: Graph) -> set[str]:
    """The stored tensors that a BatchNorm reads as its statistics."""
    return Flow(graph).statistics.intersection(graph.tensors)


def size_sources(graph: Graph) -> set[str]:
    """The values from which a shape or another attribute is computed."""
    return Flow(graph).sizes


def _opened(graph: Graph, prefix: str = "") -> Iterator[Node]:
    """The nodes of `graph` and of its subgraphs as one list, in which a subgraph reads its node's inputs."""
    for index, node in enumerate(graph.nodes):
        for part, subgraph in enumerate(node.subgraphs):
            scope = f"{prefix}<{index}.{part}>"
            inner = list(_opened(subgraph, scope))
            names = {name: scope + name for each in inner for name in (*each.reads, *each.outputs) if name}
            names |= operands(node, subgraph)
            yield from (each.renamed(names) for each in inner)
        yield node


def _rearranges(node: Node) -> bool:
    return OPS[node.op].copies or OPS[node.op].quantizes


class Flow:
    """Sets of values by their place in a graph. Each includes what reaches that place rearranged.

    Attributes:
        data: The values that depend on an input.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.replace(nodes=tuple(_opened(graph)))
        self.data = dependents(self.graph, graph.input_names)

    def _nodes(self, *ops: str) -> Iterator[Node]:
        return (node for node in self.graph.nodes if node.op in ops)

    @cached_property
    def _products(self) -> list[Node]:
        return [node for node in self.graph.nodes if OPS[node.op].product]

    def _upstream(self, names: Iterable[str], through: Callable[[Node], Iterable[str]]) -> set[str]:
        """`names`, and the inputs that `through` gives for the node that makes each value found."""
        found = set(names) - {""}
        pending = list(found)
        while pending:
            if node := self.graph.producers.get(pending.pop()):
                new = set(through(node)) - found - {""}
                found |= new
                pending += new
        return found

    def _unarranged(self, node: Node) -> tuple[str, ...]:
        return value_inputs(node) if _rearranges(node) else ()

    def _reaching(self, names: Iterable[str], *, ops: Collection[str] = ()) -> set[str]:
        """Those of `names` that depend on no input, and what they are made of by rearranging, or by one of `ops`."""
        return self._upstream(
            (name for name in names if name not in self.data),
            lambda node: node.inputs if node.op in ops else self._unarranged(node),
        )

    def _maker(self, name: str) -> Node | None:
        """The node that computes a value, before any rearrangement."""
        node = self.graph.producers.get(name)
        while node and len(sources := self._unarranged(node)) == 1:
            node = self.graph.producers.get(sources[0])
        return node

    def _beside_data(self, node: Node) -> tuple[str, str]:
        """The two inputs of a node, if just one depends on an input: that one first. Otherwise two empty names."""
        pair = node.input(0), node.input(1)
        if (pair[0] in self.data) == (pair[1] in self.data):
            return "", ""
        return pair if pair[0] in self.data else (pair[1], pair[0])

    @cached_property
    def statistics(self) -> set[str]:
        """BatchNorm's running statistics."""
        return self._reaching(node.input(slot) for node in self.graph.nodes for slot in OPS[node.op].statistics)

    @cached_property
    def in_weight_slots(self) -> set[str]:
        names = [node.input(slot) for node in self.graph.nodes for slot in OPS[node.op].weights]
        return self._reaching([*names, *(name for node in self._nodes("Einsum") for name in node.inputs)])

    @cached_property
    def in_products(self) -> set[str]:
        """Matrices and filters."""
        return self._reaching(
            name for node in self._products for name in node.inputs[: 2 if OPS[node.op].is_affine else None]
        )

    @cached_property
    def filters(self) -> set[str]:
        """The filters of convolutions that are not transposed."""
        return self._reaching(node.input(1) for node in self._nodes("Conv"))

    @cached_property
    def in_affine_slots(self) -> set[str]:
        """Biases, slopes, the scales of norms, and all that recurrent layers hold: what only a layer has."""
        layers = (node for node in self.graph.nodes if node.op != "Gather" and node.op != "Einsum")
        return self._reaching(
            node.input(slot) for node in layers for slot in OPS[node.op].weights if slot > 1 or not OPS[node.op].product
        )

    def with_a_bias(self, is_bias: Callable[[str], bool]) -> set[str]:
        """The matrices and filters of the layers that add a stored tensor for which `is_bias` holds."""
        found = []
        for layer in (node for node in self._products if OPS[node.op].is_affine):
            adder = self.graph.sole_reader(layer.output(0))
            added = adder.inputs if adder and adder.op in ("Add", "BiasAdd") else ()
            if any(name in self.graph.tensors and is_bias(name) for name in self._reaching([layer.input(2), *added])):
                found.append(layer.input(0) if layer.input(1) in self.data else layer.input(1))
        return self._reaching(found)

    @cached_property
    def sizes(self) -> set[str]:
        """What a shape or another attribute is computed from."""
        return self._upstream((name for node in self.graph.nodes for name in node.refs), contents_read)

    @cached_property
    def quantization(self) -> set[str]:
        """Scales and zero points."""
        return self._reaching(name for node in self.graph.nodes if OPS[node.op].quantizes for name in node.inputs[1:])

    @cached_property
    def only_compared(self) -> set[str]:
        """Thresholds and indices: values that only comparisons and casts to integers read."""
        found: set[str] = set()
        used = set(self.graph.outputs)
        for node in reversed(self.graph.nodes):
            rounds = node.op == "Cast" and np.dtype(node.attrs["dtype"]).kind in "biu"
            if OPS[node.op].is_predicate or rounds:
                found.update(node.inputs)
            elif _rearranges(node) and used.isdisjoint(node.outputs) and not found.isdisjoint(node.outputs):
                found.update(self._unarranged(node))
            else:
                used.update(inputs_read(node))
        return found - used

    def _is_root(self, node: Node) -> bool:
        if node.op == "Pow":
            exponent = self.graph.tensors.get(node.input(1))
            return exponent is not None and exponent.size == 1 and abs(np.asarray(exponent).item()) == 0.5
        return node.op in ("Sqrt", "Rsqrt")

    @cached_property
    def _fixed_roots(self) -> list[Node]:
        return [node for node in self.graph.nodes if self._is_root(node) and node.input(0) not in self.data]

    @cached_property
    def under_roots(self) -> set[str]:
        """Variances: values whose root is taken, with nothing to keep them from turning negative."""
        return self._reaching((node.input(0) for node in self._fixed_roots), ops={"Add"})

    @cached_property
    def under_logarithms(self) -> set[str]:
        """Values whose logarithm is taken, such as the classes' prior probabilities."""
        return self._reaching((node.input(0) for node in self._nodes("Log")), ops={"Add"})

    @cached_property
    def standardizing(self) -> set[str]:
        """The mean and the deviation of `(x - mean) / deviation`, where no distance is taken."""
        found = []
        for node in self._nodes("Div"):
            centring = None if node.input(1) in self.data else self._maker(node.input(0))
            if centring and centring.op == "Sub" and self._beside_data(centring)[0] == centring.input(0):
                found += [centring.input(1), node.input(1)]
        return self._reaching(found) - self.centres

    @cached_property
    def in_arithmetic(self) -> set[str]:
        """What is added to, subtracted from, multiplies or divides values that depend on an input."""
        return self._reaching((self._beside_data(node)[1] for node in self._nodes(*_ARITHMETIC)), ops=_ARITHMETIC)

    @cached_property
    def epsilons(self) -> set[str]:
        """What is added to a value just before its root or logarithm is taken."""
        users = (node for node in self.graph.nodes if self._is_root(node) or node.op == "Log")
        sums = (self._maker(node.input(0)) for node in users)
        return self._reaching(name for node in sums if node and node.op == "Add" for name in node.inputs)

    @cached_property
    def means(self) -> set[str]:
        """What is subtracted in a norm that divides by the root of a stored variance.

        (x - mean) / sqrt(var + epsilon),  or  offset - mean * scale / sqrt(var + epsilon)
        """
        stored = self.graph.tensors
        scaled = {
            root.output(0)
            for root in self._fixed_roots
            if any(name in stored for name in self._reaching(root.inputs[:1], ops={"Add"}))
        }
        if not scaled:
            return set()
        found = []
        for node in self.graph.nodes:
            if (node.op in ("Mul", "Div", "Reciprocal") or _rearranges(node)) and not scaled.isdisjoint(node.inputs):
                if node.output(0) not in self.data:
                    scaled.add(node.output(0))
                elif (centring := self._centring(self._beside_data(node)[0])) is not None:
                    found.append(centring.input(1))
            elif node.op == "Sub" and node.input(1) in scaled and (product := self._maker(node.input(1))):
                found += [name for name in product.inputs if name not in scaled]
        return self._reaching(found)

    def _centring(self, name: str) -> Node | None:
        """The Sub that gives a value, which may have been scaled since."""
        node = self._maker(name)
        if node and node.op == "Mul":
            node = self._maker(self._beside_data(node)[0])
        return node if node and node.op == "Sub" else None

    @cached_property
    def before_logarithms(self) -> set[str]:
        """The matrices and filters whose results go to a logarithm, with at most an offset or a floor between."""

        def through(node: Node) -> Iterable[str]:
            varying = self._data_inputs(node)
            if node.op == "Where" or (node.op in ("Add", "Mul", "Div", "Clip", "Maximum") and len(varying) == 1):
                return varying
            return self._unarranged(node)

        logged = self._upstream((node.input(0) for node in self._nodes("Log", "Log1p")), through)
        products = (node for node in self._products if node.output(0) in logged)
        return self._reaching(name for node in products for name in node.inputs)

    def _data_inputs(self, node: Node) -> list[str]:
        return [name for name in node.inputs if name in self.data]

    @cached_property
    def frequencies(self) -> set[str]:
        """Factors of the argument of a sine or a cosine."""

        def through(node: Node) -> Iterable[str]:
            return node.inputs[:2] if node.op in ("Mul", "Div", "MatMul", "Einsum") else self._unarranged(node)

        return self._upstream((node.input(0) for node in self._nodes("Sin", "Cos")), through)

    @cached_property
    def after_softmax(self) -> set[str]:
        """What probabilities are multiplied by, as in taking an expectation."""
        pairs = (self._beside_data(node) for node in (*self._nodes("Mul"), *self._products))
        return self._reaching(other for x, other in pairs if (maker := self._maker(x)) and maker.op == "Softmax")

    @cached_property
    def before_softmax(self) -> set[str]:
        """What is added to the scores of a softmax."""
        sums = (self._maker(node.input(0)) for node in self._nodes("Softmax"))
        return self._reaching(self._beside_data(node)[1] for node in sums if node and node.op == "Add")

    @cached_property
    def reparametrized(self) -> set[str]:
        """What passes an exponential, Abs or a gate before it meets data, as a temperature does and no literal would."""
        gates = (node for node in self._nodes("Exp", "Abs", "Activation") if node.input(0) not in self.data)

        def through(node: Node) -> Iterable[str]:
            return node.inputs[:1] if node.op in ("Clip", "Minimum", "Neg") else self._unarranged(node)

        return self._upstream((node.input(0) for node in gates), through)

    @cached_property
    def states(self) -> set[str]:
        """What stands where a layer takes activations, or a recurrent layer or a loop its first state."""
        found: list[str] = []
        for node in self.graph.nodes:
            slots = OPS[node.op].weights
            if OPS[node.op].loops:
                found += node.inputs[: node.attrs["carried"]]
            elif node.op == "MatMul" and node.input(1) not in self.data:
                found.append(node.input(0))
            elif slots and node.op not in ("Gather", "Einsum"):
                found += [name for position, name in enumerate(node.inputs) if position not in slots]
        return self._reaching(found)

    @cached_property
    def _normalized(self) -> set[str]:
        """The results of norms without a scale of their own, whether they are ops or arithmetic."""
        found = set()
        for node in self.graph.nodes:
            if OPS[node.op].normalizes or (_rearranges(node) and node.input(0) in found):
                found.add(node.output(0))
            elif node.op in ("Mul", "Div") and self.data.issuperset(node.inputs):
                makers = (self._maker(name) for name in node.inputs)
                if any(maker and self._gives_a_deviation(maker) for maker in makers):
                    found.add(node.output(0))
        return found

    def _gives_a_deviation(self, node: Node) -> bool:
        if node.op in ("Reciprocal", "Clip", "Add") or (node.op == "Div" and node.input(0) not in self.data):
            inner = self._maker(next(iter(self._data_inputs(node)), ""))
            return inner is not None and (self._is_root(inner) or inner.op == "Norm")
        return self._is_root(node) or node.op == "Norm"

    @cached_property
    def norm_affines(self) -> set[str]:
        """The scale that follows a norm as arithmetic, and the offset that follows that."""
        found = []
        for node in self._nodes("Mul"):
            x, scale = self._beside_data(node)
            if x in self._normalized:
                follower = self.graph.sole_reader(node.output(0))
                found += [scale, self._beside_data(follower)[1] if follower and follower.op == "Add" else ""]
        return self._reaching(found)

    @cached_property
    def lone_biases(self) -> set[str]:
        """What an Add gives to a layer with one output and no bias."""
        layers = (node for node in self.graph.nodes if has_one_output(self.graph, node) and not node.input(2))
        adders = (self.graph.sole_reader(layer.output(0)) for layer in layers)
        return self._reaching(name for adder in adders if adder and adder.op == "Add" for name in adder.inputs)

    @cached_property
    def centres(self) -> set[str]:
        """What is subtracted from a value to take a distance, and scales it: the centres and widths of a radial basis."""
        measures = [*self._nodes("Square", "Pow", "Abs", "Norm")]
        measures += [node for node in self._nodes("Mul") if node.input(0) == node.input(1)]

        def through(node: Node) -> Iterable[str]:
            return self._beside_data(node)[:1] if node.op in ("Mul", "Div") else self._unarranged(node)

        measured = self._upstream((node.input(0) for node in measures), through)
        differences = {node.output(0) for node in self._nodes("Sub") if all(self._beside_data(node))} & measured
        pairs = (self._beside_data(node) for node in self._nodes("Mul", "Div"))
        widths = [width for x, width in pairs if x in differences]
        return self._reaching([*widths, *(self._beside_data(self.graph.producers[name])[1] for name in differences)])

    def preprocessing(self, weights: Iterable[str]) -> tuple[set[str], set[str]]:
        """What meets an input, element by element, before any of `weights` or a norm does.

        Returns:
            What is subtracted or divided by, with the factor that follows a subtraction; and the other terms and factors.
        """
        learnt = dependents(self.graph, weights)
        normalized = dependents(self.graph, self._normalized)
        standardizing, others = [], []
        for node in self.graph.nodes:
            x, other = self._beside_data(node) if node.op in _ARITHMETIC or node.op == "BiasAdd" else ("", "")
            if not x or x in learnt:
                continue
            before = self._maker(x)
            follows_sub = before is not None and before.op == "Sub" and all(self._beside_data(before))
            if node.op in ("Sub", "Div") or (node.op == "Mul" and follows_sub):
                standardizing.append(other)
            elif x not in normalized:
                others.append(other)
        return self._reaching(standardizing, ops=_ARITHMETIC), self._reaching(others, ops=_ARITHMETIC)
