import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from mstrain import Model, ModelError
from mstrain.formats.onnx import read
from tests.formats.onnx.files import assert_near, load, model_of, normal, run_file, run_onnxruntime
from tests.helpers import op_types


def unary(nodes, opset=18, **tensors):
    return model_of(f"(float[N, 4, 6, 6] x) => (y) {{ {nodes} }}", opset, **tensors)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


SPELLINGS = [
    (7, "y = Softmax(x)", {}),
    (11, "y = LogSoftmax <axis = 2> (x)", {}),
    (11, "y = Hardmax <axis = 2> (x)", {}),
    (7, "y = Clip <min = -0.5, max = 0.25> (x)", {}),
    (7, 'y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5> (x)', {}),
    (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (x)', {}),
    (9, "y = Upsample(x, s)", {"s": floats(1, 1, 1.5, 3)}),
    (10, "y = Resize(x, s)", {"s": floats(1, 1, 0.7, 0.6)}),
    (11, 'y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, e, e, s)',
     {"e": floats(), "s": ints(2, 4, 4, 9)}),
    (9, "y = Slice <starts = [1], ends = [9223372036854775807], axes = [2]> (x)", {}),
    (9, "y, rest = Split <axis = 1, split = [1, 3]> (x)", {}),
    (9, "y, places = TopK <k = 2> (x)", {}),
    (9, "a = Unsqueeze <axes = [0, 2]> (x)  y = Squeeze <axes = [2]> (a)", {}),
    (7, "y, mask = Dropout <ratio = 0.3> (x)", {}),
    (11, "y = ReduceL2 <axes = [1, -1], keepdims = 0> (x)", {}),
    (11, 'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', {}),
    (7, "y = SpaceToDepth <blocksize = 3> (x)", {}),
    (9, "y = MeanVarianceNormalization(x)", {}),
    (21, "y = GroupNormalization <num_groups = 2> (x, s, s)", {"s": normal(4)}),
    (11, "y = ConvTranspose <strides = [2, 3], output_shape = [12, 17]> (x, w)", {"w": normal(4, 2, 3, 3)}),
    (11, 'y = ConvTranspose <strides = [2, 2], auto_pad = "SAME_LOWER", group = 2> (x, w)', {"w": normal(4, 2, 3, 3)}),
    (13, "e = Unsqueeze(end, a)  y = Slice(x, a, e, b)", {"end": np.int64(2**63 - 1), "a": ints(0), "b": ints(3)}),
    (13, "s = Shape(x)  r = Reshape(x, s)  y = GlobalMaxPool(r)", {}),
    (11, "s = Shape(x)  r = Reshape(x, s)  y = Softmax <axis = 2> (r)", {}),
    (13, "y = Compress <axis = 1> (x, keep)", {"keep": np.array([True, False, False, True])}),
    (13, "s = SplitToSequence <axis = 2> (x, n)  y = SequenceAt(s, i)", {"n": np.int64(4), "i": np.int64(-1)}),
    (13, "n = Neg(x) s = SequenceConstruct(x, n, x) t = SequenceErase(s)"
         " y = ConcatFromSequence <axis = -1, new_axis = 1> (t)", {}),
    (14, "y = Trilu <upper = 0> (x, k)", {"k": np.int64(-1)}),
    (13, "a = Mul(x, k)  b = Round(a)  c = Mul(b, k)  d = Div(c, k)  y = Floor(d)", {"k": np.float32(41)}),
    (13, 'h = Cast <to = 10> (x)  s = Add(h, k)  y = Cast <to = 1> (s)', {"k": np.float16(0)}),
]  # fmt: skip


@pytest.mark.parametrize(("opset", "nodes", "tensors"), SPELLINGS, ids=[f"{row[0]} {row[1]}" for row in SPELLINGS])
def test_spellings_of_each_opset(opset, nodes, tensors):
    model, x = unary(nodes, opset, **tensors), normal(2, 4, 6, 6).astype(np.float16).astype(np.float32)
    assert_near(run_file(load(model), x)[0], run_onnxruntime(model, x)[0])


def test_an_old_softmax_over_the_last_axis_stays_one_op():
    model = model_of("(float[N, 3] x) => (float[N, 3] y) { r = Relu(x)  y = Softmax(r) }", 9)
    assert op_types(load(model).graph) == ["Activation", "Softmax"]


def test_large_weights_are_views_of_the_file():
    w = normal(40, 40)
    data = model_of("(float[N, 40] x) => (float[N, 40] y) { y = MatMul(x, w) }", w=w).SerializeToString()
    stored = read(data, None).graph.tensors["w"]
    np.testing.assert_array_equal(stored, w)
    assert np.shares_memory(stored, np.frombuffer(data, np.uint8))


def test_parameters_merged_behind_identity_train_apart_and_tied_ones_together():
    nodes = "second = Identity(first)  a = MatMul(x, first)  b = MatMul(a, second)  c = MatMul(b, tied)  y = MatMul(c, tied)"
    source = model_of(
        f"(float[N, 3] x) => (float[N, 3] y) {{ {nodes} }}", first=normal(3, 3), tied=normal(3, 3, seed=1)
    )
    model = Model.load(source.SerializeToString())
    model.compile("sgd", "mse", trainable=["second", "tied"])
    model.train_step(normal(2, 3), normal(2, 3))
    weights = model.get_weights()
    assert set(weights) == {"first", "second", "tied"}
    np.testing.assert_array_equal(weights["first"], normal(3, 3))
    assert not np.array_equal(weights["second"], weights["first"])


def test_a_file_saved_while_training_is_read_in_inference_form():
    nodes = """a, m, v = BatchNormalization <training_mode = 1, momentum = 0.99> (x, s, s, s, var)
        y = Dropout(a, rate, training)"""
    graph = load(unary(nodes, s=normal(4), var=np.ones(4, np.float32), rate=np.float32(0.25), training=np.True_)).graph
    assert op_types(graph) == ["BatchNorm", "Dropout"]
    assert (graph.nodes[0].attrs["momentum"], graph.nodes[1].attrs["rate"]) == (0.01, 0.25)


def test_boundary_types_and_dynamic_sizes_are_the_files():
    text = "(int64[batch, ?] x) => (float16[batch, ?, 2] y, int64[batch, ?] x) { y = Gather(table, x) }"
    model = Model.load(model_of(text, table=normal(5, 2).astype(np.float16)).SerializeToString())
    assert tuple(model.inputs[0]) == ("x", ("batch", None), np.int64)
    rows, same = model(np.array([[4, 0, 1]]))
    assert (rows.dtype, same.dtype) == (np.float16, np.int64)
    np.testing.assert_array_equal(rows[0], normal(5, 2).astype(np.float16)[[4, 0, 1]])


def test_local_functions_take_attributes_and_call_each_other():
    model = model_of(
        """(float[N, 3] x) => (float[N, 3] y) { a = local.Layer <slope = 0.3> (x, w)  y = local.Layer(a, w) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Layer <slope: float = 0.1> (x, w) => (y) { p = MatMul(x, w)  y = local.Leak <alpha: float = @slope> (p) }
        <domain: "local", opset_import: ["": 18]>
        Leak <alpha> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }""",
        w=normal(3, 3),
    )
    assert_near(run_file(load(model), normal(2, 3))[0], run_onnxruntime(model, normal(2, 3))[0])


def test_nodes_may_come_in_any_order():
    assert op_types(load(unary("y = Neg(a)  a = Abs(x)")).graph) == ["Abs", "Neg"]


def test_sparse_initialisers_are_expanded():
    model = model_of("(float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }")
    parts = numpy_helper.from_array(floats(5, 7), "w"), numpy_helper.from_array(ints(1, 2))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert load(model).graph.tensors["w"].tolist() == [[0, 5], [7, 0]]


def test_renamed_weights_get_their_layers_names():
    nodes = """["/body/body.0/MatMul"] a = MatMul(x, "onnx::MatMul_7")
        [unnamed] b = MatMul(a, val_3)  c = Add(b, "out.bias")  [node_5] y = MatMul(c, val_9)"""
    tensors = {"onnx::MatMul_7": normal(6, 6), "val_3": normal(6, 6), "out.bias": normal(6), "val_9": normal(6, 6)}
    model = unary(nodes, **tensors)
    model.graph.node[-1].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'top', 'top.proj', 'linear']")
    assert load(model).aliases == {"onnx::MatMul_7": "body.0.weight", "val_3": "out.weight", "val_9": "top.proj.weight"}


def test_constants_and_placeholders_do_not_train():
    nodes = """ones = Constant <value = float[4] {1, 1, 1, 1}> ()  zeros = Constant <value = float[4] {0, 0, 0, 0}> ()
        grid = Constant <value = float[6] {2, 3, 4, 5, 6, 7}> ()  v = Constant <value = float[6] {2, 3, 4, 5, 6, 7}> ()
        a = MatMul(x, w)  b = InstanceNormalization(a, ones, zeros)  c = Add(b, grid)  y = MatMul(c, v)"""
    assert set(Model.load(unary(nodes, w=normal(6, 6)).SerializeToString()).get_weights()) == {"w", "v"}


def test_metadata_is_json_under_our_key():
    model = unary("y = Relu(x)")
    helper.set_model_props(model, {"mstrain": json.dumps({"classes": ["a", "b"]}), "author": "not JSON"})
    assert load(model).metadata == {"classes": ["a", "b"]}


class TestExternalData:
    @pytest.fixture
    def model(self, tmp_path):
        (tmp_path / "model").mkdir()
        model = model_of("(float[N, 3] x) => (float[N, 3] y) { y = Gemm(x, w, b) }", w=normal(3, 3), b=normal(3))
        onnx.save(model, tmp_path / "model/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
        (tmp_path / "outside.bin").write_bytes(bytes(100))
        return onnx.load(tmp_path / "model/m.onnx", load_external_data=False)

    def test_is_mapped(self, model, tmp_path):
        tensors = load(model, tmp_path / "model").graph.tensors
        np.testing.assert_array_equal(tensors["b"], normal(3))
        assert not tensors["w"].flags.owndata and not tensors["w"].flags.writeable

    def test_needs_a_folder(self, model):
        with pytest.raises(ModelError, match="load the model from its path"):
            load(model)

    @pytest.mark.parametrize(
        ("key", "value", "message"),
        [
            ("location", "../outside.bin", "outside the model's folder"),
            ("location", "{folder}/outside.bin", "outside the model's folder"),
            ("location", "link.bin", "outside the model's folder"),
            ("location", "up/outside.bin", "outside the model's folder"),
            ("location", "absent.bin", "is missing"),
            ("location", "loop", "loop"),
            ("location", "", "is missing"),
            ("offset", "40", "lie outside"),
            ("offset", "-4", "lie outside"),
            ("length", "8", "expected 36 bytes"),
            ("length", "many", "'many'"),
        ],
    )
    def test_stays_inside_its_file_and_folder(self, model, tmp_path, key, value, message):
        for name, target in {"link.bin": tmp_path / "outside.bin", "up": tmp_path, "loop": "loop"}.items():
            (tmp_path / "model" / name).symlink_to(target)
        entry = next(entry for entry in model.graph.initializer[0].external_data if entry.key == key)
        entry.value = value.format(folder=tmp_path)
        with pytest.raises(ModelError, match=f"initialiser 'w'.*{message}"):
            load(model, tmp_path / "model")
