import numpy as np
import pytest

from mstrain.graph import Graph, Node, TensorSpec
from mstrain.ops import evaluate
from mstrain.passes.lora import LoRA, adaptable, add_adapters, plan_adapters, untied
from tests.helpers import run_graph
from tests.passes.random_graphs import Net, seeded_inputs


@pytest.mark.parametrize("operands", [("u", "v"), ("v", "v")], ids=["two weights", "one weight twice"])
def test_a_product_of_adapted_weights_equals_its_merged_form(operands):
    rng = np.random.default_rng(0)

    def random(*shape):
        return rng.normal(size=shape).astype(np.float32)

    x, weights = random(4, 4), {name: random(4, 4) for name in operands}
    nodes = Node("MatMul", operands, ("product",)), Node("Add", ("x", "product"), ("y",))
    graph = Graph(nodes, (TensorSpec("x", x.shape, x.dtype),), ("y",), weights)
    adapters = plan_adapters(graph, weights, 0.5)
    tensors = {name: random(*shape) for a in adapters for name, shape in zip(a.names, a.shapes(2))}
    merged = {a.weight: a.merged(weights[a.weight], *map(tensors.get, a.names)) for a in adapters}

    (y,) = evaluate(add_adapters(graph, adapters, tensors), [x])
    np.testing.assert_allclose(y, x + merged[operands[0]] @ merged[operands[1]], atol=1e-5)


LAYERS = {
    "dense": ((4, 6), lambda net, w: net.add("MatMul", "x", w, net.values(6))),
    "flipped": ((6, 4), lambda net, w: net.add("MatMul", "x", w, transpose_a=True, transpose_b=True)),
    "transposed": ((6, 4), lambda net, w: net.add("MatMul", "x", net.add("Transpose", w))),
    "on the left": ((6, 4), lambda net, w: net.add("MatMul", w, "x")),
    "tied": (
        (6, 4),
        lambda net, w: net.add("MatMul", net.add("Gather", w, net.constant([1])), net.add("Transpose", w)),
    ),
    "filter": ((6, 2, 2), lambda net, w: net.add("Conv", "x", w, filter_layout="osi", groups=2)),
}


@pytest.mark.parametrize(("shape", "layer"), LAYERS.values(), ids=LAYERS)
def test_adapters_start_at_zero_and_equal_their_merged_weight(shape, layer):
    net = Net(x=(2, 4, 4))
    graph = net.done(layer(net, w := net.values(*shape)))
    assert adaptable(graph, net.weights) == [w]
    (adapter,), x = plan_adapters(graph, [w], 0.5), seeded_inputs(graph)["x"]
    down, up = adapter.initial(3, net.rng).values()
    assert (down.shape, up.shape, up.any()) == ((3, 4), (6, 3), False)
    up = net.rng.normal(size=up.shape).astype(np.float32)
    adapted = add_adapters(graph, [adapter], dict(zip(adapter.names, (down, up))))
    # Any other use of the weight stays as it was.
    merged = untied(graph, {w: "own"})
    merged = merged.replace(tensors={**merged.tensors, "own": adapter.merged(graph.tensors[w], down, up)})
    assert (w in merged.tensors) == any(node.op == "Gather" for node in graph.nodes)
    np.testing.assert_allclose(run_graph(adapted, x), run_graph(merged, x), atol=1e-5)


@pytest.mark.parametrize("option", [{"rank": 0}, {"alpha": 0}, {"targets": []}])
def test_adapters_that_could_not_learn_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LoRA(**option)
