"""Mending the spellings of exporters that fail where PyTorch's own functions, or their gradients, are finite."""

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Activation
from mstrain.passes.rewriter import Rewriter


def stable_forms(graph: Graph) -> Graph:
    """Rewrite a specialised graph to compute the same, also at the points named here.

    Log(Sigmoid(x))            ->  -Softplus(-x), as the sigmoid of -100 is 0
    Log(1 - Sigmoid(x))        ->  -Softplus(x), as that of 17 is 1
    Log(Exp(a) + Exp(b))       ->  LogAddExp(a, b), as Exp(89) overflows
    Atan(y / x)                ->  AtanOfRatio(y, x), the core of `atan2`, for x = 0
    Where(d == 0, c, n / d)    ->  Where(d == 0, c, n / Where(d == 0, 1, d)), as in `sinc`, for d = 0
    """
    if not any(node.op in _REWRITES for node in graph.nodes):
        return graph
    builder = Rewriter(graph)
    for node in graph.nodes:
        rewrite = _REWRITES.get(node.op)
        builder.keep((rewrite and rewrite(builder, node)) or node)
    return builder.finish()


def _operands(graph: Graph, name: str, op: str, **attrs: object) -> tuple[str, ...]:
    """What `name` is made from, if a node of that op and those attributes makes it."""
    node = graph.producers.get(name)
    is_match = node and node.op == op and all(node.attrs.get(key) == value for key, value in attrs.items())
    return node.inputs if node and is_match else ()


def _logarithm(builder: Rewriter, node: Node) -> Node | None:
    graph, (x,) = builder.source, node.inputs

    def minus_softplus(argument: str) -> Node:
        softplus = builder.add("Activation", argument, name=node.name, kind=Activation.SOFTPLUS)
        return node.replace(op="Neg", inputs=(softplus,))

    if logits := _operands(graph, x, "Activation", kind=Activation.SIGMOID):
        return minus_softplus(builder.add("Neg", *logits, name=node.name))
    if terms := _operands(graph, x, "Sub"):
        one, logits = graph.constant(terms[0]), _operands(graph, terms[1], "Activation", kind=Activation.SIGMOID)
        if logits and one is not None and (one == 1).all() and graph.types[x] == graph.types[logits[0]]:
            return minus_softplus(*logits)
    exponents = [_operands(graph, term, "Exp") for term in _operands(graph, x, "Add")]
    if exponents and all(exponents):
        return node.replace(op="LogAddExp", inputs=(*exponents[0], *exponents[1]))
    return None


def _arc_tangent(builder: Rewriter, node: Node) -> Node | None:
    ratio = _operands(builder.source, node.inputs[0], "Div")
    return node.replace(op="AtanOfRatio", inputs=ratio) if ratio else None


def _guarded_division(builder: Rewriter, node: Node) -> Node | None:
    graph, (condition, guard, otherwise) = builder.source, node.inputs
    ratio = _operands(graph, otherwise, "Div")
    if not ratio or not _operands(graph, condition, "Equal") or not graph.types[otherwise].is_float:
        return None
    # A division by a constant, such as the scale before an attention's mask, needs no guard.
    if graph.constant(ratio[1]) is not None or graph.sole_reader(otherwise) is not node:
        return None
    divisor = builder.add("Where", condition, builder.constant(1.0), ratio[1], name=node.name)
    return node.replace(inputs=(condition, guard, builder.add("Div", ratio[0], divisor, name=node.name)))


_REWRITES = {"Log": _logarithm, "Atan": _arc_tangent, "Where": _guarded_division}
