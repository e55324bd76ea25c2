"""Our files keep the rules of Lite's runtimes, which `export` checks, and load again as the models that they came from."""

import numpy as np
import pytest

import mstrain
from mstrain.formats import ms
from mstrain.formats.ms import wire
from mstrain.graph import Quantized
from tests.formats.ms.cases import normal
from tests.formats.ms.files import File, primitives
from tests.formats.ms.models import assert_exports, assert_same_outputs, export, from_text, predict_here
from tests.formats.ms.rule_cases import OTHERS, STATISTICS, TIED, weight
from tests.formats.ms.runtime_rules import broken_rules
from tests.formats.ms.training import assert_goes_on_training
from tests.helpers import op_types


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ms"


@pytest.mark.parametrize("name", OTHERS)
def test_against_onnx_runtime(name, path):
    case = OTHERS[name]
    assert_exports(case._replace(batches=case.batches[-1:]), path, predict_here)


@pytest.mark.parametrize("name", TIED)
def test_a_tied_weight_is_one_weight_again_after_two_exports(name, path):
    case = TIED[name]
    model, (x,) = case.model(), case.batches[-1]
    adapted = export(model, path)
    export(mstrain.Model.load(path.read_bytes()), path)
    again = mstrain.Model.load(path)
    assert sorted(again.get_weights()) == sorted(model.get_weights())
    assert_same_outputs(again(*adapted(x)), case.expected((x,)))
    # Each use of the weight follows it.
    for loaded in (model, again):
        loaded.set_weights({"w": loaded.get_weights()["w"] / 2})
    assert_same_outputs(again(*adapted(x)), model(x))


def edited(path, name, data):
    """The bytes of a file with other `data` in one tensor."""
    old = next(tensor["data"] for tensor in wire.decode(path.read_bytes())["allTensors"] if tensor["name"] == name)
    before, _, after = path.read_bytes().partition(bytes(old))
    return before + data(bytes(old)) + after


def test_a_copy_that_another_program_has_changed_is_a_weight_of_its_own(path):
    export(TIED["autoencoder"].model(), path)
    changed = edited(path, "w", lambda data: bytes(4) + data[4:])
    assert len(mstrain.Model.load(changed).get_weights()) == 2


def test_a_record_of_ties_that_does_not_fit_is_refused(path):
    export(TIED["autoencoder"].model(), path)
    with pytest.raises(mstrain.ModelError, match="record of tied weights"):
        mstrain.Model.load(edited(path, "mstrain.ties", lambda data: data.replace(b'["w"', b'["q"')))


def test_a_large_matrix_is_stored_once_for_the_products_that_pack_it_alike(path):
    text = "(float[N, 400] x) => (float[N, 400] y) { a = MatMul (x, w) b = MatMul (a, w) y = MatMul (b, w) }"
    export(from_text(text, w=weight(400, 400)), path)
    assert path.stat().st_size < 1.1 * 400 * 400 * 4


def test_prelu_stays_one_op_where_lite_knows_its_channels(path):
    case = OTHERS["prelu"]
    export(case._replace(text=case.text.replace("N,", "2,")).model(), path)
    assert primitives(path.read_bytes()).count("PReLUFusion") == 1


@pytest.mark.parametrize("width", [5, 192])
def test_a_layer_norm_loads_as_one_op_however_it_is_written(width, path):
    text = f"(float[N, T, {width}] x) => (float[N, T, {width}] y) {{ y = LayerNormalization (x, scale, offset) }}"
    model, x = from_text(text, scale=normal(width), offset=normal(width, seed=1)), normal(2, 3, width)
    export(model, path)
    assert ("LayerNormFusion" in primitives(path.read_bytes())) == (width == 192)
    assert op_types(ms.read(path.read_bytes()).graph) == ["LayerNorm"]
    assert_same_outputs(predict_here(path, x), model(x))


def test_relu6_is_not_fused_into_a_window_of_seven(path):
    text = "(float[1, 2, 9, 9] x) => (float[1, 2, 3, 3] y) { a = Conv (x, w) y = Clip (a, zero, six) }"
    export(from_text(text, w=weight(2, 2, 7, 7), zero=np.float32(0), six=np.float32(6)), path)
    assert "Activation" in primitives(path.read_bytes())


INT8 = {
    "groups": ("a = Reshape (x, image) y = Conv <group = 3> (a, w)", "?, ?, ?, ?", weight(6, 2, 2, 2)),
    "transposed groups": (
        "a = Reshape (x, image) y = ConvTranspose <group = 3> (a, w)",
        "?, ?, ?, ?",
        weight(6, 2, 2, 2),
    ),
    "split": (
        "q, k = Split <axis = 1, num_outputs = 2> (w) a = MatMul (x, q) b = MatMul (x, k) y = Mul (a, b)",
        "?, ?",
        weight(24, 10),
    ),
    "slice": ("q = Slice (w, one, four, one) y = MatMul (x, q)", "?, ?", weight(24, 10)),
}


@pytest.mark.parametrize("name", INT8)
def test_the_parts_of_an_int8_weight_are_stored_as_int8(name, path):
    body, dims, values = INT8[name]
    text = f"(float[N, 24] x) => (float[{dims}] y) {{ {body} }}"
    model, x = from_text(text, w=values, image=[-1, 6, 2, 2], one=[1], four=[4]), normal(2, 24)
    export(model, path, quantize="int8")
    matrices = [tensor for tensor in ms.read(path.read_bytes()).graph.tensors.values() if tensor.ndim > 1]
    assert {type(tensor) for tensor in matrices} == {Quantized}
    np.testing.assert_allclose(mstrain.Model.load(path)(x), model(x), atol=0.02 * np.abs(model(x)).max())


def test_an_int8_weight_that_other_ops_read_is_stored_as_floats(path):
    text = "(float[N, 10, 12] x) => (float[N, 10, 12] y) { a = Mul (x, w) b = MatMul (w, u) y = Add (a, b) }"
    model, x = from_text(text, w=weight(10, 12), u=weight(12, 12)), normal(2, 10, 12)
    export(model, path, quantize="int8")
    np.testing.assert_allclose(mstrain.Model.load(path)(x), model(x), atol=0.02)


STEPS = {
    "frozen backbone": ("a = Conv (x, w) f = Conv (a, u)", {"trainable": ["dense"]}),
    "groups": ("a = Conv (x, w) f = Conv <group = 4> (a, grouped)", {}),
    "frozen groups": ("a = Conv (x, w) f = Conv <group = 4> (a, grouped)", {"trainable": ["w", "dense"]}),
    "layer scale and prelu": ("a = Conv (x, w) b = Mul (a, scale) f = PRelu (b, slope)", {}),
    "frozen norm": ("a = Conv (x, w) f = BatchNormalization (a, s, o, m, v)", {"freeze_batch_norm": True}),
    "weight norm": ("n = ReduceL2 (w) unit = Div (w, n) f = Conv (x, unit)", {}),
    "transposed depthwise": (
        "a = Conv (x, w) f = ConvTranspose <group = 8, strides = [2, 3], pads = [1, 0, 0, 2]> (a, thin)",
        {},
    ),
    "tied and transposed": ("a = Conv (x, w) b = Conv (a, u) f = ConvTranspose <strides = [2, 2]> (b, u)", {}),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_loads_without_the_nodes_that_only_lite_needs(name, path):
    body, options = STEPS[name]
    text = f"""(float[N, 3, 6, 6] x) => (float[N, 5] y) {{
        {body} t = Tanh (f) p = GlobalAveragePool (t) rows = Flatten (p) y = MatMul (rows, dense) }}"""
    tensors = {"w": weight(8, 3, 3, 3), "u": weight(8, 8, 3, 3), "grouped": weight(8, 2, 3, 3), "dense": weight(8, 5)}
    model = from_text(
        text, **tensors, **STATISTICS, thin=weight(8, 1, 3, 2), scale=normal(8, 1, 1), slope=normal(8, 1, 1, seed=1)
    )
    model.compile("momentum", "cross_entropy", learning_rate=0.1, **options)
    stored = assert_goes_on_training(model, [(normal(4, 3, 6, 6, seed=seed), np.arange(4)) for seed in range(3)], path)
    assert sorted(stored.trainable_names) == sorted(model.trainable_names)

    file = ms.read(path.read_bytes())
    assert not [
        node.name for node in file.training.step.nodes if "mstrain.zero" in node.name or "workspace" in node.name
    ]
    assert "Concat" not in op_types(file.training.step)
    export(stored, again := path.with_name("again.ms"), training=True)
    assert sorted(primitives(again.read_bytes())) == sorted(primitives(path.read_bytes()))


def test_the_checks_find_a_plain_translation_at_fault(path):
    file = File()
    x, filters, scale = file.input((2, 5, 5, 4)), file.constant(weight(4, 3, 3, 2)), file.constant(normal(4))
    fields = {"kernel_size": (3, 3), "stride": (1, 1), "dilation": (1, 1), "pad_list": (3, 3, 0, 0), "group": 2}
    a, b = (file.node("Conv2DFusion", x, filters, **fields) for _ in range(2))
    y = file.node("MulFusion", file.node("AddFusion", a, b), scale)
    file.tensors[y]["dims"] = (2, 9, 3, 4)
    file.node("Assign", scale, file.node("Neg", scale))
    path.write_bytes(file.bytes(y))
    assert set(broken_rules(path)) == {
        "workspace_holds_each_packed_filter",
        "groups_are_depthwise",
        "trained_tensors_are_read_at_each_step",
        "forward_nodes_of_a_step_read_a_computed_value",
        "no_variable_is_read_after_its_update",
        "products_have_their_own_weights",
        "pads_are_shorter_than_windows",
    }
