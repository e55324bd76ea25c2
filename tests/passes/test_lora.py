import numpy as np
import pytest

from mstrain.graph import Graph, Node, TensorSpec
from mstrain.ops import evaluate
from mstrain.passes.lora import add_adapters, plan_adapters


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
