import pytest

from mstrain.graph import Builder, Ref
from mstrain.passes.fold_batch_norm import fold_batch_norm
from mstrain.passes.layout import to_layout
from mstrain.passes.specialize import specialize
from tests.helpers import op_types
from tests.passes.random_graphs import RandomNet, assert_equivalent

LAYOUTS = [("channels_last", "sio"), ("channels_first", "ois"), ("channels_last", "osi")]


@pytest.mark.parametrize("seed", range(9))
def test_layout_and_folding_change_no_result(seed):
    graph = RandomNet(seed, batch=1 + seed % 2).grow(25)
    assert_equivalent(graph, to_layout(fold_batch_norm(graph, graph.variables), *LAYOUTS[seed % 3]))


def with_work_to_fold(graph):
    """The same graph with a Reshape to its own Shape after each node, computed constants, and dead nodes."""
    builder = Builder([*graph.input_names, *graph.tensors, *graph.producers])
    for name, tensor in graph.tensors.items():
        if name in graph.variables:
            builder.store(name, tensor)
        else:
            builder.add("Neg", builder.constant(-tensor), output=name)
    for node in graph.nodes:
        inner = tuple(map(builder.fresh, node.outputs))
        builder.append(node.replace(outputs=inner))
        for value, name in zip(inner, node.outputs):
            builder.add("Sin", value)
            builder.add("Reshape", value, shape=Ref(builder.add("Shape", value)), output=name)
    return builder.graph(graph.inputs, graph.outputs, variables=graph.variables)


@pytest.mark.parametrize("seed", range(3))
def test_specialize_changes_no_result(seed):
    before = with_work_to_fold(RandomNet(seed).grow(15))
    after = specialize(before, [spec.shape for spec in before.inputs])
    assert {"Shape", "Sin"}.isdisjoint(op_types(after))
    assert_equivalent(before, after)
