"""BatchNorm that is traced in training mode: it normalises by the batch's moments, and averages them into stored ones."""

import math
from collections import Counter
from typing import NamedTuple

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import JaxprBuilder, TracedValue
from mstrain.formats.jaxpr.recognition.norms import Norm, batch_norm, norm_in
from mstrain.formats.jaxpr.recognition.sample import NotPolynomialError, Sample
from mstrain.graph import Node
from mstrain.graph.validation import in_running_order

_MOST_STEPS = 6
"""The longest chain of nodes from a moment to its moving average."""


class _Average(NamedTuple):
    """`result` is `stored`, moved by `share` of the way to a batch's moment."""

    result: str
    stored: TracedValue
    share: float


def use_running_statistics(at: JaxprBuilder) -> None:
    """Replace such arithmetic by BatchNorm nodes with its momentum, which use the batch's moments only in training.

    The averages are usually results that the function drops, so this must come before the graph is pruned.
    """
    finder, renames = _Finder(at), dict[str, str]()
    for node in list(at.nodes):
        if node.op in ("Mul", "Div"):
            at.layer = node.name
            norm = norm_in(at, at.values[node.outputs[0]])
            if norm and (y := finder.replacement(norm)):
                renames[y.name] = node.outputs[0]
    replaced = set(renames.values())
    kept = [node.renamed(renames) for node in at.nodes if replaced.isdisjoint(node.outputs)]
    at.nodes = list(in_running_order(kept))


class _Finder:
    def __init__(self, at: JaxprBuilder) -> None:
        self._at, self._graph = at, at.graph((), ())
        # A layer that is used twice starts its second average from its first.
        self._stored = {name: value for name, value in at.values.items() if at.is_parameter(value)}

    def replacement(self, norm: Norm) -> TracedValue | None:
        at = self._at
        mean, var = self._average(norm.mean), self._average(norm.var)
        if not (mean and var and math.isclose(mean.share, var.share, rel_tol=1e-4) and self._is_over_batch(norm)):
            return None
        self._stored |= {mean.result: mean.stored, var.result: var.stored}
        stored = norm._replace(
            mean=at.reshape(mean.stored, norm.mean.shape), var=at.reshape(var.stored, norm.var.shape)
        )
        return batch_norm(at, stored, momentum=round(mean.share, 7))

    def _is_over_batch(self, norm: Norm) -> bool:
        axes = tuple(axis for axis, size in enumerate(dims.padded(norm.mean.shape, norm.x.ndim)) if size == 1)
        try:
            sample = Sample(self._at, norm.x)
            return 0 in axes and sample.are_moments(norm.mean, norm.var, sample.x.shape, axes)
        except NotPolynomialError:
            return False

    def _average(self, moment: TracedValue) -> _Average | None:
        moment = self._at.unshaped(moment)
        for node in self._followers(moment) if moment.name in self._at.on_data else ():
            result = self._at.values[node.outputs[0]]
            terms = self._terms(result, moment, _MOST_STEPS) if node.op in ("Add", "Sub") else None
            if not terms or len(terms) != 2 or moment.name not in terms or result.size != moment.size:
                continue
            weight = terms.pop(moment.name)
            ((old, kept),) = terms.items()
            is_debiased = any(reader.op == "Div" for reader in self._graph.readers(result.name))
            # A variance's weight may hold the correction n / (n - 1).
            is_average = 0 <= kept < 1 and (math.isnan(weight) or 0.999 < weight / (1 - kept) < 2.001)
            if is_average and not is_debiased:
                return _Average(result.name, self._stored[old], 1 - kept)
        return None

    def _followers(self, moment: TracedValue) -> list[Node]:
        """The nodes that lie a few steps after `moment`, and give values of its size."""
        found, names = list[Node](), [moment.name]
        for _ in range(_MOST_STEPS):
            readers = dict.fromkeys(node for name in names for node in self._graph.readers(name))
            nodes = [node for node in readers if self._at.values[node.outputs[0]].size == moment.size]
            found, names = found + nodes, [node.outputs[0] for node in nodes]
        return found

    def _terms(self, value: TracedValue, moment: TracedValue, steps: int) -> Counter | None:
        """`value` as a weighted sum of `moment` and stored values. A weight that follows from the batch size is NaN."""
        at = self._at
        value = at.unshaped(value)
        if value == moment or value.name in self._stored:
            return Counter({value.name: 1})
        operands = at.operands(value, "Add", "Sub", "StopGradient", "Mul", "Div") if steps else []
        if scaling := operands and at.scaling(value):
            parts = [scaling]
        elif at.made_by(value, "Mul", "Div"):
            varied = [x for x in operands if x.size != 1 or x.name in at.on_data]
            is_scaled = len(varied) == 1 and (at.made_by(value, "Mul") or varied[0] == operands[0])
            parts = [(varied[0], math.nan)] if is_scaled else []
        else:
            parts = list(zip(operands, (1, -1 if at.made_by(value, "Sub") else 1)))
        total: Counter = Counter()
        for part, factor in parts:
            if (terms := self._terms(part, moment, steps - 1)) is None:
                return None
            total.update({name: weight * factor for name, weight in terms.items()})
        return total or None
