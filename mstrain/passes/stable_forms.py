"""Mending the spellings of exporters that fail where PyTorch's own functions, or their gradients, are finite."""

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Activation
from mstrain.passes.patterns import Apply, Capture, Match
from mstrain.passes.rules import RuleBuilder, new_node, rewrite, rule

_SIGMOID = Apply("Activation", Capture("x"), kind=Activation.SIGMOID)


def stable_forms(graph: Graph) -> Graph:
    """Rewrite a specialised graph to compute the same, also at the points named here.

    Log(Sigmoid(x))            ->  -Softplus(-x), as the sigmoid of -100 is 0
    Log(1 - Sigmoid(x))        ->  -Softplus(x), as that of 17 is 1
    Log(Exp(a) + Exp(b))       ->  LogAddExp(a, b), as Exp(89) overflows
    Atan(y / x)                ->  AtanOfRatio(y, x), the core of `atan2`, for x = 0
    Where(d == 0, c, n / d)    ->  Where(d == 0, c, n / Where(d == 0, 1, d)), as in `sinc`, for d = 0
    """
    return rewrite(graph, [_log_sigmoid, _log_add_exp, _arc_tangent, _guarded_division])


@rule(Apply("Log", _SIGMOID | Capture("one") - _SIGMOID))
def _log_sigmoid(builder: RuleBuilder, match: Match) -> Node | None:
    x = match["x"]
    if "one" in match:
        one = builder.source.constant(match["one"])
        if one is None or (one != 1).any() or builder.shape(x) != builder.shape(builder.root.input(0)):
            return None
    else:
        x = builder.emit(new_node("Neg", x))
    return new_node("Neg", builder.emit(new_node("Activation", x, kind=Activation.SOFTPLUS)))


@rule(Apply("Log", Apply("Exp", Capture("a")) + Apply("Exp", Capture("b"))))
def _log_add_exp(builder: RuleBuilder, match: Match) -> Node:
    return new_node("LogAddExp", match["a"], match["b"])


@rule(Apply("Atan", Capture("y") / Capture("x")))
def _arc_tangent(builder: RuleBuilder, match: Match) -> Node:
    return new_node("AtanOfRatio", match["y"], match["x"])


@rule(Apply("Where", Apply("Equal").named("test"), Capture("guard"), (Capture("n") / Capture("d")).named("ratio")))
def _guarded_division(builder: RuleBuilder, match: Match) -> Node | None:
    # A division by a constant, such as the scale before an attention's mask, needs no guard.
    is_constant = builder.source.constant(match["d"]) is not None
    if is_constant or not builder.type(match["ratio"]).is_float or not builder.has_one_reader(match["ratio"]):
        return None
    divisor = builder.emit(new_node("Where", match["test"], builder.constant(1.0), match["d"]))
    return new_node("Where", match["test"], match["guard"], builder.emit(new_node("Div", match["n"], divisor)))
