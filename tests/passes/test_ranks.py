import numpy as np

from mstrain.passes.analysis.sizes import infer_sizes
from mstrain.passes.ranks import with_known_ranks
from mstrain.passes.specialize import specialize
from tests.formats.onnx.files import load, model_of, normal, run_onnxruntime
from tests.helpers import run_graph


def squeezed_if_one(ending, **tensors):
    """What PyTorch writes for `x.squeeze(2)` on a dynamic axis."""
    text = f"""(float[n, 4, frames] x) => (float[?, ?] y) {{
        length = Shape<start = 2>(x)
        single = Equal(length, one)
        h = If(single) <
            then_branch = a () => (float[?, ?] squeezed) {{ squeezed = Squeeze(x, two) }},
            else_branch = b () => (float[?, ?, ?] whole) {{ whole = Identity(x) }}
        >
        {ending}
    }}"""
    return model_of(text, one=[1], two=[2], **tensors)


def test_the_only_side_that_lets_the_model_run_is_taken():
    model = squeezed_if_one("y = Concat<axis = 0>(h, row)", row=normal(1, 4))
    graph, x = with_known_ranks(load(model).graph), normal(3, 4, 1)
    assert "If" not in {node.op for node in graph.nodes} and infer_sizes(graph).shape("x") == (None, 4, 1)
    np.testing.assert_array_equal(run_graph(specialize(graph, [x.shape]), x)[0], run_onnxruntime(model, x)[0])


def test_a_branch_stays_if_the_model_runs_either_way():
    graph = load(squeezed_if_one("y = Flatten(h)")).graph
    assert with_known_ranks(graph) is graph


def test_a_squeeze_without_axes_takes_the_fixed_ones():
    graph = load(model_of("(float[n, 1, tokens, 1] x) => (float[?, ?] y) { y = Squeeze(x) }")).graph
    assert infer_sizes(with_known_ranks(graph)).shape("y") == (None, None)
