"""What the analysis can prove, and what it leaves open."""

import numpy as np
import pytest

from mstrain.errors import ModelError
from mstrain.graph.symbolic import symbol
from mstrain.passes.analysis.sizes import infer_sizes, typed_example
from tests.formats.onnx.files import load, model_of, normal

N, LENGTH = symbol("n"), symbol("length")


def graph_of(text, **tensors):
    return load(model_of(text, **tensors)).graph


def test_heads_of_attention_keep_their_sizes():
    text = """(float[n, length, 8] x) => (float[?, ?, ?, ?] y) {
        leading = Shape<end = 2>(x)
        target = Concat<axis = 0>(leading, heads)
        y = Reshape(x, target)
    }"""
    sizes = infer_sizes(graph_of(text, heads=[-1, 4]))
    assert (sizes["y"].shape, sizes.shape("y")) == ((N, LENGTH, 2, 4), (None, None, 2, 4))
    assert sizes["target"].contents.tolist() == [N, LENGTH, -1, 4] and sizes.constant("target") is None


def test_a_cut_is_no_constant():
    sizes = infer_sizes(graph_of("(float[n] x) => (float[?] y) { y = Slice(x, zero, end) }", zero=[0], end=[80000]))
    assert sizes.shape("y") == (None,) and sizes["y"].shape != (N,)


def test_a_later_node_fixes_an_input():
    text = "(float[n, length] x) => (float[?, ?] y) { r = Relu(x)  y = MatMul(r, w) }"
    sizes = infer_sizes(graph_of(text, w=normal(8, 3)))
    assert [sizes[name].shape for name in "xry"] == [(N, 8), (N, 8), (N, 3)]


def test_a_name_that_one_input_repeats_stands_for_two_sizes():
    height, width = infer_sizes(graph_of("(float[n, n] x) => (float[?, ?] y) { y = Relu(x) }"))["y"].shape
    assert height != width


def test_a_comparison_allows_for_an_empty_input():
    text = "(float[n] x) => (bool[1] a, bool[1] b) { s = Shape(x)  a = Equal(s, zero)  b = Less(s, zero) }"
    sizes = infer_sizes(graph_of(text, zero=[0]))
    assert sizes.constant("a") is None and sizes.constant("b").tolist() == [False]


BRANCHES = """(float[n, length] x, bool high) => (float[?, ?] y) {
    y = If(high) <
        then_branch = a () => (float[?, ?] wide) { wide = MatMul(x, first) },
        else_branch = b () => (float[?, ?] narrow) { narrow = MatMul(x, second) }
    >
}"""


def test_each_branch_has_its_own_demands():
    graph = graph_of(BRANCHES, first=normal(8, 1), second=normal(4, 1))
    sizes, node = infer_sizes(graph), graph.producers["y"]
    assert (sizes["x"].shape, sizes["y"].shape) == ((N, LENGTH), (N, 1))
    inner = [sizes.inside(node, key)[node.attrs[key].input_names[0]].shape for key in ("then_branch", "else_branch")]
    assert inner == [(N, 8), (N, 4)]


def test_a_size_in_which_branches_differ_is_open():
    assert infer_sizes(graph_of(BRANCHES, first=normal(8, 1), second=normal(8, 2))).shape("y") == (None, None)


def test_a_squeeze_of_any_axis_has_no_rank():
    sizes = infer_sizes(graph_of("(float[n, 1] x) => (float[?] y) { s = Squeeze(x)  y = Softmax(s) }"))
    assert sizes["y"].dims is None and sizes["y"].dtype == np.float32
    with pytest.raises(ModelError, match="rank of 'y'"):
        sizes.shape("y")


def test_a_loop_keeps_the_sizes_that_no_round_changes():
    text = """(float[n, 3] x, int64 count) => (float[?, ?] kept, float[?, ?] grown) {
        kept, grown = Loop(count, , x, x) <
            body = round (int64 i, bool go, float[?, ?] a, float[?, ?] b) => (bool on, float[?, ?] c, float[?, ?] d) {
                on = Identity(go)  c = Relu(a)  d = Concat<axis = 1>(b, a)
            }
        >
    }"""
    sizes = infer_sizes(graph_of(text))
    assert sizes["kept"].shape == (N, 3) and sizes["grown"].shape[0] == N and sizes.shape("grown") == (None, None)


def test_a_node_that_can_never_run_is_a_fault():
    graph = graph_of("(float[n, 5] x) => (float[?, ?] y) { [dense] y = MatMul(x, w) }", w=normal(8, 3))
    assert "5 and 8" in infer_sizes(graph).faults[0]
    with pytest.raises(ModelError, match="'dense'"):
        typed_example(graph)


def test_an_example_for_a_model_that_takes_one_length():
    text = """(float[n, 1, length] x) => (float[?, ?, ?] y) {
        frames = Conv<strides = [2], pads = [1, 1]>(x, w)
        y = Concat<axis = 1>(frames, positions)
    }"""
    typed = typed_example(graph_of(text, w=normal(1, 1, 3), positions=normal(1, 1, 1500)), batch=2, every_value=True)
    assert typed.types["x"].shape == (1, 1, 3000) and typed.types["frames"].shape == (1, 1, 1500)
