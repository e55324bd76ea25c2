"""Weighing the evidence on a stored tensor. One of several elements is a weight unless something shows otherwise."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from mstrain.graph import Graph
from mstrain.passes.analysis.roles import naming
from mstrain.passes.analysis.roles.contents import Contents
from mstrain.passes.analysis.roles.flow import Flow
from mstrain.passes.analysis.roles.kinds import Origin, Role, TensorRole, with_role

_HAND_WRITTEN = 16
"""In a layer's slot, so few round or regular numbers are likelier the first weights of a hand-built model than a table."""


def find_roles(
    graph: Graph, stated: Mapping[str, TensorRole], origins: Mapping[str, Origin] | None = None
) -> dict[str, TensorRole]:
    """The role of each stored float tensor, in the graph's order. The `stated` ones stand."""
    order = dict.fromkeys([*(name for node in graph.nodes for name in node.reads), *graph.tensors])
    floats = [name for name in order if name in graph.tensors and graph.tensors[name].dtype.kind == "f"]
    roles = {name: stated[name] for name in floats if name in stated}
    if unstated := [name for name in floats if name not in stated]:
        evidence = _Evidence(graph, origins or {})
        with np.errstate(all="ignore"):
            roles |= {name: evidence.role(name) for name in unstated}
            # Preprocessing is what comes before the first layer, so it is told once the layers are known.
            for name in evidence.preprocessing(with_role(roles, Role.WEIGHT, Role.FROZEN)).difference(stated):
                roles[name] = TensorRole(Role.CONSTANT, "preprocessing of an input")
    return {name: roles[name] for name in floats}


class _Evidence:
    """Each rule gives the reason why a tensor is a constant, or "" if it finds none."""

    def __init__(self, graph: Graph, origins: Mapping[str, Origin]) -> None:
        self.graph, self.origins, self.flow = graph, origins, Flow(graph)

    def role(self, name: str) -> TensorRole:
        contents = Contents(self.graph.tensors[name])
        if not contents.size:
            return TensorRole(Role.CONSTANT, "empty")
        if name in self.flow.statistics:
            return TensorRole(Role.STATISTIC)
        reason = self._setting(name) or self._table(name, contents)
        if not reason and self.origins.get(name) != Origin.PARAMETER:
            reason = self._statistic(name, contents) or self._unlike_a_weight(name, contents)
        return TensorRole(Role.CONSTANT if reason else Role.WEIGHT, reason)

    def _setting(self, name: str) -> str:
        """Places to which no gradient comes."""
        if name in self.flow.sizes:
            return "gives a size"
        if name in self.flow.quantization:
            return "a quantiser's scale"
        if name in self.flow.only_compared and name not in self.flow.in_weight_slots:
            return "a threshold or an index"
        return ""

    def _table(self, name: str, contents: Contents) -> str:
        """Tables that stay fixed even where a module holds them as parameters."""
        flow = self.flow
        if naming.names_a_running_statistic(name):
            return "a stored statistic, by its name"
        if name not in flow.in_weight_slots and contents.masks_out():
            # An exporter may have folded a learnt bias and a mask into one tensor.
            is_learnt = self.origins.get(name) == Origin.PARAMETER and contents.is_finite() and not contents.is_round()
            return "" if is_learnt else "a mask"
        if name in flow.in_affine_slots or name in self._in_biased_layers or contents.fill is not None:
            return ""
        if name in flow.before_logarithms and contents.is_nonnegative():
            is_learnt = self.origins.get(name) == Origin.PARAMETER and not contents.is_sparse()
            return "" if is_learnt else "a filter bank before a logarithm"
        if name in flow.frequencies and contents.is_nonnegative() and contents.is_monotonic():
            return "the frequencies of a sine"
        if name in flow.after_softmax and contents.is_ramp():
            return "takes an expectation"
        if contents.is_sinusoid_table():
            return "a table of sinusoids"
        if contents.is_triangular_mask():
            return "a mask"
        if name in flow.filters and contents.is_symmetric() and not contents.is_identity():
            return "a symmetric filter"
        return ""

    @cached_property
    def _in_biased_layers(self) -> set[str]:
        """Matrices and filters with a learnt bias. A fixed transform has none."""

        def is_bias(name: str) -> bool:
            contents = Contents(self.graph.tensors[name])
            if not contents.size or contents.long_axes > 1:
                return False
            return naming.names_a_layer_weight(name) or contents.fill is None

        return self.flow.with_a_bias(is_bias)

    def _statistic(self, name: str, contents: Contents) -> str:
        flow = self.flow
        if naming.is_module_path(name) and naming.names_a_layer_weight(name):
            return ""
        if contents.size == 1 and name in flow.epsilons:
            return "a single number under a root or a logarithm"
        if name in flow.under_roots:
            return "a variance: its root is taken"
        if name in flow.under_logarithms:
            return "its logarithm is taken"
        if name in flow.means:
            return "the mean of a norm with stored statistics"
        if name in flow.standardizing and contents.size > 1:
            return "standardises: (x - mean) / deviation"
        if naming.names_a_statistic(name) and name in flow.in_arithmetic and name not in flow.centres:
            return "a stored statistic, by its name"
        return ""

    def _unlike_a_weight(self, name: str, contents: Contents) -> str:
        if contents.size == 1:
            return "" if self._is_learnt_number(name, contents) else "a single number"
        if name in self.flow.in_affine_slots or name in self._in_biased_layers or naming.names_a_layer_weight(name):
            return ""
        if name in self.origins and name in self.flow.reparametrized:
            return ""
        return self._formula(name, contents) if contents.fill is None else self._filled(name, contents.fill)

    def _is_learnt_number(self, name: str, contents: Contents) -> bool:
        flow = self.flow
        is_placed = name in flow.in_weight_slots or name in flow.lone_biases or name in flow.norm_affines
        fills_a_tensor = any(node.op in ("Expand", "Tile") for node in flow.graph.readers(name))
        if contents.ndim and is_placed and not fills_a_tensor:
            return True
        if name in self.origins or name in flow.reparametrized:
            return not naming.names_something_fixed(name)
        return naming.is_path_of_a_weight(name)

    def _filled(self, name: str, value: float) -> str:
        """Weights start as zeros, ones or a small layer scale, so equal elements alone show nothing."""
        if naming.names_something_fixed(name):
            return "a fixed table, by its name"
        if name in self.flow.filters and value:
            return "a filter that sums or averages"
        if name in self.origins or naming.names_something_learnt(name):
            return ""
        if not value and name in self.flow.states:
            return "a state that starts at zero"
        if not value and name in self.flow.before_softmax and self.graph.tensors[name].shape[-3:-2] == (1,):
            return "a mask"
        return "one whole number throughout" if abs(value) > 1 and value.is_integer() else ""

    def _formula(self, name: str, contents: Contents) -> str:
        if name in self.flow.in_weight_slots and name not in self.origins and contents.size <= _HAND_WRITTEN:
            return ""
        if naming.names_a_detector_table(name) and contents.is_nonnegative():
            return "a fixed table, by its name"
        if contents.is_round():
            # An exporter may have folded the signs of a binarised layer, and any layer may start as an identity.
            is_binarized = not contents.is_nonnegative() and not (name in self.origins and naming.is_given_name(name))
            is_layer = name in self.flow.in_products and (is_binarized or contents.is_identity())
            return "" if is_layer else "a table of whole numbers or halves"
        if contents.is_progression():
            return "a progression"
        if contents.is_sparse() and not contents.is_identity():
            return "a sparse table without negative values"
        if contents.is_symmetric() and not contents.is_identity():
            return "a symmetric table"
        if name not in self.origins and contents.has_each_column_twice():
            return "a table of rotations"
        batch = next((spec.shape[0] for spec in self.graph.inputs if spec.shape), None)
        if isinstance(batch, int) and name not in self.flow.in_weight_slots and contents.repeats_for_each_of(batch):
            return "one copy for each example"
        return ""

    def preprocessing(self, weights: tuple[str, ...]) -> set[str]:
        """Those of `weights` that only standardise an input."""
        flow = self.flow
        loose = [name for name in weights if name not in flow.in_weight_slots and name not in flow.norm_affines]
        if not loose:
            return set()
        standardizing, others = flow.preprocessing(set(weights).difference(loose))
        found = set()
        for name in loose:
            origin, contents = self.origins.get(name), Contents(self.graph.tensors[name])
            is_held = origin or naming.is_module_path(name)
            if name in standardizing and name not in flow.centres:
                is_learnt = origin == Origin.PARAMETER or (is_held and naming.names_a_layer_weight(name))
                if naming.names_a_statistic(name) or not is_learnt:
                    found.add(name)
            elif name in others and contents.long_axes <= 1 and not origin and not naming.is_path_of_a_weight(name):
                found.add(name)
        return found
