import numpy as np
import pytest

from mstrain import Model, ModelError
from tests.formats.onnx.files import assert_near, load, model_of, normal, run_onnxruntime

STEP = "product = MatMul(h, w) next = Tanh(product)"
BODY = "body = step (int64 i, bool going, float[N, 3] h) => (bool again, float[N, 3] next"
TRAINABLE = {
    "fixed count": f"""
        count = Constant <value = int64 {{4}}> ()  yes = Constant <value = bool {{1}}> ()
        first = ReduceSum <keepdims = 0> (x, one)
        y = Loop (count, yes, first) <{BODY}) {{ again = Identity(going) {STEP} }}>""",
    "count from a shape, gathering by round": f"""
        sizes = Shape(x)  axis = Constant <value = int64 {{1}}> ()  count = Gather(sizes, axis)
        first = ReduceSum <keepdims = 0> (x, one)
        last, all = Loop (count, , first) <{BODY}, float[N, 3] row) {{
            again = Identity(going) {STEP} token = Gather <axis = 1> (x, i) row = Mul(next, token) }}>
        y = ReduceSum <keepdims = 0> (all, zero)""",
    "condition on a counter": """
        endless = Constant <value = int64 {9223372036854775807}> ()  yes = Constant <value = bool {1}> ()
        first = ReduceSum <keepdims = 0> (x, one)  start = Constant <value = int64 {1}> ()
        y, end = Loop (endless, yes, first, start) <
            body = step (int64 i, bool going, float[N, 3] h, int64 k) => (bool again, float[N, 3] next, int64 doubled) {
                product = MatMul(h, w) next = Tanh(product) doubled = Add(k, k)
                sizes = Shape(x) axis = Constant <value = int64 {1}> () limit = Gather(sizes, axis)
                again = Less(doubled, limit) }>""",
    "slicing by round, growing a value": """
        count = Constant <value = int64 {3}> ()  first = Slice(x, zero, one, one)
        grown = Loop (count, , first) <
            body = step (int64 i, bool going, float[N, M, 3] h) => (bool again, float[N, K, 3] next) {
                again = Identity(going) start = Unsqueeze(i, zero) end = Add(start, one)
                token = Slice(x, start, end, one) product = MatMul(token, w) next = Concat <axis = 1> (h, product) }>
        y = ReduceSum <keepdims = 0> (grown, one)""",
    "appending to a sequence": """
        count = Constant <value = int64 {5}> ()  tokens = SplitToSequence <axis = 1, keepdims = 0> (x)
        empty = SequenceEmpty()  first = ReduceSum <keepdims = 0> (x, one)  begun = SequenceInsert(empty, first)
        list = Loop (count, , begun) <
            body = step (int64 i, bool going, seq(float[N, 3]) before) => (bool again, seq(float[N, 3]) after) {
                again = Identity(going) h = SequenceAt(tokens, i) product = MatMul(h, w) next = Tanh(product)
                after = SequenceInsert(before, next) }>
        joined = ConcatFromSequence <axis = 1> (list)  y = Slice(joined, one, four, one)""",
    "scan backwards": """
        first = ReduceSum <keepdims = 0> (x, one)
        last, all = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            body = step (float[N, 3] h, float[N, 3] token) => (float[N, 3] next, float[N, 3] row) {
                product = MatMul(h, w) next = Tanh(product) row = Mul(next, token) }> (first, x)
        y = Gather <axis = 2> (all, second)""",
    "branch on the data": """
        h = ReduceSum <keepdims = 0> (x, one)  total = ReduceSum <keepdims = 0> (x)
        low = Constant <value = float {-1000}> ()  big = Greater(total, low)
        y = If (big) <then_branch = yes () => (float[N, 3] next) { product = MatMul(h, w) next = Tanh(product) },
                      else_branch = no () => (float[N, 3] same) { same = Identity(h) }>""",
    "shape of the outer graph in a body": f"""
        count = Constant <value = int64 {{2}}> ()  first = ReduceSum <keepdims = 0> (x, one)  sizes = Shape(first)
        y = Loop (count, , first) <{BODY}) {{
            again = Identity(going) product = MatMul(h, w) flat = Flatten <axis = 0> (product)
            next = Reshape(flat, sizes) }}>""",
}
UNTIL_SMALL = f"""
    yes = Constant <value = bool {{1}}> ()  count = Constant <value = int64 {{50}}> ()
    first = ReduceSum <keepdims = 0> (x, one)
    [shrink] y = Loop (count, yes, first) <{BODY}) {{
        {STEP} size = ReduceL2 <keepdims = 0> (next) low = Constant <value = float {{0.1}}> ()
        again = Greater(size, low) }}>"""


def network(nodes, w=None):
    axes = {name: [value] for name, value in {"zero": 0, "one": 1, "four": 4}.items()}
    w = 0.3 * normal(3, 3) if w is None else w
    return model_of(f"(float[N, 5, 3] x) => (float[N, 3] y) {{ {nodes} }}", w=w, second=np.int64(2), **axes)


@pytest.mark.parametrize("case", TRAINABLE)
def test_runs_trains_and_exports(case, tmp_path):
    nodes, x, w, step = TRAINABLE[case], normal(2, 5, 3), 0.3 * normal(3, 3), 2e-3 * normal(3, 3, seed=1)
    model = Model.load(network(nodes).SerializeToString())
    (expected,) = run_onnxruntime(network(nodes), x)
    assert_near(model(x), expected)

    model.compile("sgd", "mse")
    gradient = model.gradients(x, np.zeros_like(expected))["w"]
    above, below = (np.square(run_onnxruntime(network(nodes, w + sign * step), x)[0]).mean() for sign in (1, -1))
    assert (gradient * step).sum() == pytest.approx((above - below) / 2, rel=1e-2)

    model.export(tmp_path / "out.onnx")
    assert_near(run_onnxruntime(tmp_path / "out.onnx", x)[0], expected)


def test_a_loop_that_the_data_ends_predicts_and_is_refused_at_compile(tmp_path):
    model, x = Model.load(network(UNTIL_SMALL).SerializeToString()), normal(2, 5, 3)
    (expected,) = run_onnxruntime(network(UNTIL_SMALL), x)
    assert_near(model(x), expected)
    model.export(tmp_path / "out.onnx")
    assert_near(run_onnxruntime(tmp_path / "out.onnx", x)[0], expected)
    with pytest.raises(ModelError, match="shrink"):
        model.compile("sgd", "mse")


def test_a_loop_that_never_ends_is_refused():
    endless = TRAINABLE["condition on a counter"].replace("Add(k, k)", "Mul(k, k)")
    with pytest.raises(ModelError, match="does not end"):
        Model.load(network(endless).SerializeToString())


def test_a_weight_of_a_subgraph_belongs_to_the_model():
    own = "=> (float[N, 3] next) <float[3, 3] inner = {1, 0, 0, 0, 2, 0, 0, 0, 3}> { product = MatMul(h, inner)"
    nodes = TRAINABLE["branch on the data"].replace("=> (float[N, 3] next) { product = MatMul(h, w)", own)
    assert list(Model.load(network(nodes).SerializeToString()).get_weights()) == ["inner"]


def test_unsupported_ops_in_subgraphs_are_listed_even_after_a_fault():
    nodes = TRAINABLE["branch on the data"].replace("Greater", "Wider").replace("Tanh", "Squash")
    with pytest.raises(ModelError, match=r"(?s)Wider.*Squash"):
        load(network(nodes))
