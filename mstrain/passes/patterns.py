"""Patterns of nodes, written as the arithmetic that they match.

    x = Capture("x")
    SWISH = x * Apply("Activation", x, kind="sigmoid")
    Matcher(graph).match(SWISH, "y")  # {"x": "hidden"}, or None

A pattern looks back from one value, so a match costs the same in a graph of any size.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mstrain.graph import Graph, Node
from mstrain.ops import OPS, attributes

Match = dict[str, Any]
"""By label: the name of a value, the contents of a `Number`, or the nodes that a `Through` passed."""

_COMMUTATIVE = ("Add", "Mul", "Maximum", "Minimum", "Equal", "NotEqual")


class Matcher:
    """Finds patterns in one graph."""

    def __init__(self, graph: Graph) -> None:
        self.source, self.producers = graph, graph.producers

    def match(self, pattern: "Pattern", name: str) -> Match | None:
        """The first way in which the value `name` fits `pattern`."""
        return next(pattern.matches(self, name, {}), None)

    def number(self, name: str) -> float | None:
        """The contents of a stored value that has one element and never changes."""
        is_single = name in self.source.tensors and self.source.tensors[name].size == 1
        return float(value.item()) if is_single and (value := self.source.constant(name)) is not None else None

    def rank(self, name: str) -> int:
        """A value has at least this many axes."""
        return self.source.types[name].ndim if name in self.source.types else 0

    def numbers_add_axes(self, node: Node) -> bool:
        """Whether a number among the operands, such as one of the shape [1, 1], has more axes than the others."""
        numbers = [name for name in node.inputs if self.number(name) is not None]
        rank = max((self.source.tensors[name].ndim for name in numbers), default=0)
        return rank > 0 and all(self.rank(name) < rank for name in node.inputs if name and name not in numbers)


class Pattern:
    """`+`, `-`, `*` and `/` stand for their ops, a float for that constant, and `|` separates alternatives."""

    ops: Collection[str] = ()
    """The ops in which a match can end."""

    def matches(self, matcher: Matcher, name: str, match: Match) -> Iterator[Match]:
        """Each extension of `match` under which the value `name` fits."""
        raise NotImplementedError

    def named(self, label: str) -> "Pattern":
        return Capture(label, self)

    def __or__(self, other: "Pattern") -> "Pattern":
        return _Either(self, other)

    def __add__(self, other: "Pattern | float") -> "Pattern":
        return Apply("Add", self, other)

    def __sub__(self, other: "Pattern | float") -> "Pattern":
        return Apply("Sub", self, other)

    def __mul__(self, other: "Pattern | float") -> "Pattern":
        return Apply("Mul", self, other)

    def __truediv__(self, other: "Pattern | float") -> "Pattern":
        return Apply("Div", self, other)


class Capture(Pattern):
    """Any value, or one that fits `pattern`. A label that appears twice stands for the same value both times."""

    def __init__(self, label: str, pattern: Pattern | None = None) -> None:
        self.label, self.pattern = label, pattern
        self.ops = pattern.ops if pattern else ()

    def matches(self, matcher: Matcher, name: str, match: Match) -> Iterator[Match]:
        if self.label in match:
            if match[self.label] == name:
                yield match
        elif self.pattern:
            yield from self.pattern.matches(matcher, name, match | {self.label: name})
        else:
            yield match | {self.label: name}


@dataclass
class Number(Pattern):
    """A constant of one element: the given one, or any under a label. A variable is never a number."""

    wanted: str | float

    def matches(self, matcher: Matcher, name: str, match: Match) -> Iterator[Match]:
        number = matcher.number(name)
        if number is not None and isinstance(self.wanted, str):
            yield match | {self.wanted: number}
        elif number == self.wanted:
            yield match


class Apply(Pattern):
    """The first output of a node with one of the ops, and with these first inputs and these attributes.

    The operands of a sum, a product or an extreme may come in either order.
    """

    def __init__(self, ops: str | Collection[str], /, *inputs: Pattern | float, **attrs: Any) -> None:
        self.ops, self.attrs = (ops,) if isinstance(ops, str) else ops, attrs
        self.inputs = [each if isinstance(each, Pattern) else Number(each) for each in inputs]

    def matches(self, matcher: Matcher, name: str, match: Match) -> Iterator[Match]:
        node = matcher.producers.get(name)
        if node is None or node.op not in self.ops or node.output(0) != name or len(node.inputs) < len(self.inputs):
            return
        if any(attributes(node).get(key) != value for key, value in self.attrs.items()):
            return
        has_numbers = any(isinstance(each, Number) for each in self.inputs)
        for names in (node.inputs, node.inputs[::-1]) if node.op in _COMMUTATIVE else (node.inputs,):
            for extended in _match_all(matcher, self.inputs, names, match):
                if not (has_numbers and matcher.numbers_add_axes(node)):
                    yield extended


def _match_all(matcher: Matcher, patterns: Sequence[Pattern], names: Sequence[str], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for extended in patterns[0].matches(matcher, names[0], match):
        yield from _match_all(matcher, patterns[1:], names[1:], extended)


class _Either(Pattern):
    def __init__(self, first: Pattern, second: Pattern) -> None:
        self.first, self.second, self.ops = first, second, {*first.ops, *second.ops}

    def matches(self, matcher: Matcher, name: str, match: Match) -> Iterator[Match]:
        yield from self.first.matches(matcher, name, match)
        yield from self.second.matches(matcher, name, match)


class Through(Pattern):
    """`pattern` behind a few nodes of the given ops, or none. `label` collects those nodes, the earliest first."""

    _MOST_NODES = 6

    def __init__(self, ops: Collection[str], pattern: Pattern, label: str) -> None:
        self.passed, self.pattern, self.label, self.ops = ops, pattern, label, {*ops, *pattern.ops}

    def matches(self, matcher: Matcher, name: str, match: Match) -> Iterator[Match]:
        nodes = match.get(self.label, ())
        for _ in range(self._MOST_NODES + 1):
            yield from self.pattern.matches(matcher, name, match | {self.label: nodes})
            node = matcher.producers.get(name)
            if node is None or node.op not in self.passed:
                return
            name, nodes = node.input(0), (node, *nodes)


RESHAPES = frozenset(name for name, definition in OPS.items() if definition.reshapes)


def reshaped(pattern: Pattern, label: str = "reshapes") -> Pattern:
    """The elements of `pattern` in their order, in any shape."""
    return Through(RESHAPES, pattern, label)


def squared(pattern: Pattern) -> Pattern:
    """The labels in `pattern` make the two factors of a product equal."""
    return Apply("Square", pattern) | Apply("Pow", pattern, 2) | pattern * pattern
