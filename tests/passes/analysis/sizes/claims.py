"""Holding what the analysis claims against what `specialize` finds."""

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph.symbolic import SymbolicSize, value_at
from mstrain.passes.analysis.sizes.contents import Ratio
from mstrain.passes.specialize import specialize


def claims_hold(graph, sizes, example):
    """Check every claim at the named sizes in `example`. Returns whether the graph runs at those."""
    shapes = [[example.get(dim, dim) for dim in spec.shape] for spec in graph.inputs]
    try:
        typed = specialize(graph.replace(outputs=(*graph.tensors, *graph.producers)), shapes)
    except ModelError:
        return False
    if any(node.op == "Reshape" and not typed.types[node.inputs[0]].size for node in graph.nodes):
        return False
    assert not sizes.faults and not sizes.constraints.refute(example), example
    unknown = {}

    def agrees(claim, found):
        if isinstance(claim, Ratio):
            numerator = value_at(claim.numerator, example)
            return numerator is None or np.float32(numerator) / np.float32(claim.denominator) == found
        if isinstance(claim, SymbolicSize):
            # Two sizes that are claimed to be equal must be, even where nothing says what they are.
            value = value_at(claim, example)
            return found == (unknown.setdefault(claim, found) if value is None else value)
        return claim is None or claim == found or (claim != claim and found != found)

    for name in (*graph.input_names, *graph.producers):
        claim, found = sizes[name], typed.types[name]
        context = f"{graph.producers.get(name)} at {example}: {claim}, but {found}, {typed.constant(name)}"
        assert claim.known_dtype is None or claim.dtype == found.dtype, context
        assert claim.dims is None or (claim.ndim == found.ndim and all(map(agrees, claim.dims, found.shape))), context
        if claim.contents is not None and claim.contents.size <= 64:
            assert all(map(agrees, claim.contents.astype(object).flat, typed.constant(name).ravel().tolist())), context
    return True
