import numpy as np
import pytest

from mstrain.graph import Builder, TensorSpec, TensorType
from mstrain.passes.driver import Pass, run_passes
from mstrain.passes.specialize import specialize

FLOAT = np.dtype(np.float32)


def small_step():
    builder = Builder(["x"])
    builder.store("w", np.ones(3, np.float32))
    builder.add("Neg", builder.add("Mul", "x", "w", output="product"), output="y")
    graph = builder.graph([TensorSpec("x", (3,), FLOAT)], ["y"], variables=frozenset("w"), updates={"w": "product"})
    return specialize(graph, [(3,)])


def test_passes_run_in_order_with_their_arguments():
    def rename(graph, old, *, new):
        return graph.renamed({old: new})

    seen = []
    table = [
        Pass(rename, "product", new="a"),
        Pass(rename, "a", new="skipped", when=False),
        Pass(rename, "y", new="z", changes=("outputs",)),
    ]
    run_passes(small_step(), table, lambda name, graph: seen.append((name, *graph.producers)))
    assert seen == [("rename", "a", "y"), ("rename", "a", "z")]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: {"nodes": g.nodes[::-1]}, "nothing before it defines 'product'"),
        (lambda g: {"nodes": g.nodes * 2}, "'product' is defined twice"),
        (lambda g: {"types": {name: g.types[name] for name in "xwy"}}, "'product' has no type"),
        (lambda g: {"types": {**g.types, "y": TensorType((1,), FLOAT)}}, "the type of 'y' changed"),
        (lambda g: {"outputs": ("product",)}, r"outputs changed: \['product', 'y'\]"),
        (lambda g: {"inputs": (*g.inputs, g.inputs[0]._replace(name="y")), "nodes": g.nodes[:1]}, "inputs changed"),
        (lambda g: {"updates": {}}, "updates changed"),
        (lambda g: {"variables": frozenset()}, r"variables changed: \['w'\]"),
    ],
)
def test_the_pass_that_breaks_an_invariant_is_named(damage, message):
    def harmless(graph):
        return graph.pruned()

    def careless(graph):
        return graph.replace(**damage(graph))

    with pytest.raises(RuntimeError, match=f"the pass careless broke the graph.*{message}"):
        run_passes(small_step(), [Pass(harmless), Pass(careless), Pass(harmless)])
