"""`Model.load(outputs=...)`, and the refusals that suggest it."""

import ast
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from mstrain import Model, ModelError
from mstrain.formats import dispatch
from mstrain.graph import limits
from tests.formats.ms.files import File
from tests.formats.onnx.files import assert_near, model_of, normal, run_onnxruntime

LITE = Path(__file__).parents[1] / "fixtures" / "lite"
HEADS = """
    raw_boxes = MatMul(x, box_weight)  columns = MatMul(x, score_weight)
    raw_scores = Transpose <perm = [0, 2, 1]> (columns)"""
NMS = "kept = NonMaxSuppression(raw_boxes, raw_scores, most)"
# The outputs, what ends the detector, and the tensors that its refusal should name.
ENDINGS = {
    "suppression": ("int64[k, 3] kept", NMS, ["raw_boxes", "raw_scores"]),
    "what follows suppression": (
        "float[n, k, 4] y",
        f"{NMS} places = Gather <axis = 1> (kept, two) y = Gather <axis = 1> (raw_boxes, places)",
        ["raw_boxes", "raw_scores"],
    ),
    "an output that is whole": (
        "float[n, 6, 1] columns, int64[k, 3] kept",
        NMS,
        ["columns", "raw_boxes", "raw_scores"],
    ),
    "a threshold": (
        "float[k, 4] y",
        """best = ReduceMax <keepdims = 0> (raw_scores, one)  good = Greater(best, low)  found = NonZero(good)
        rows = Transpose(found)  y = GatherND(raw_boxes, rows)""",
        ["raw_boxes", "best"],
    ),
    "a threshold before suppression": (
        "int64[k, 3] kept",
        """good = Greater(raw_scores, low)  flat = Reshape(good, all)  boxes = Compress <axis = 1> (raw_boxes, flat)
        scores = Compress <axis = 2> (raw_scores, flat)  kept = NonMaxSuppression(boxes, scores, most)""",
        ["raw_boxes", "raw_scores"],
    ),
    "a threshold for each class": (
        "int64[2, k] first, int64[3, j] second",
        """dogs = Gather <axis = 2> (raw_boxes, two)  good = Greater(dogs, low)  first = NonZero(good)
        cats = Gather <axis = 2> (raw_boxes, one)  fine = Greater(cats, low)  second = NonZero(fine)""",
        ["raw_boxes"],
    ),
    "a count that the caller gives": (
        "float[n, 1, k] y",
        "y, places = TopK(raw_scores, most)",
        ["raw_scores"],
    ),
    "a list": ("seq(float[n, 6, 4]) y", "y = SequenceConstruct(raw_boxes, raw_boxes)", ["raw_boxes"]),
    "names of classes": (
        "string[n, 6] y",
        "place = ArgMax <axis = 2, keepdims = 0> (raw_boxes)  y = Gather(names, place)",
        ["raw_boxes"],
    ),
}


def detector(outputs, ending, strings=False):
    tensors = {"box_weight": normal(2, 4), "score_weight": normal(2, 1), "low": np.float32(0), "two": np.int64(2)}
    tensors |= {"one": [1], "all": [-1]} | ({"names": np.array(list("abcd"), object)} if strings else {})
    return model_of(f"(float[n, 6, 2] x, int64[1] most) => ({outputs}) {{ {HEADS} {ending} }}", **tensors)


def suggested(source):
    with pytest.raises(ModelError) as refusal:
        Model.load(source)
    return ast.literal_eval(re.search(r"outputs=(\[.*\])", str(refusal.value))[1])


@pytest.mark.parametrize("case", ENDINGS)
def test_a_refusal_names_the_tensors_that_load(case):
    outputs, ending, names = ENDINGS[case]
    source, x = detector(outputs, ending, "names" in ending), normal(1, 6, 2)
    assert suggested(source.SerializeToString()) == names
    model = Model.load(source.SerializeToString(), outputs=names)
    assert [spec.name for spec in model.inputs] == ["x"]
    source.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name != "columns")
    expected = dict(zip((value.name for value in source.graph.output), run_onnxruntime(source, x, np.array([2]))))
    for name, found in zip(names, model(x) if names[1:] else [model(x)], strict=True):
        assert_near(found, expected[name])


def test_a_cut_detector_trains_and_exports(tmp_path):
    model = Model.load(detector("int64[k, 3] kept", NMS).SerializeToString(), outputs=["raw_scores", "raw_boxes"])
    assert [(spec.name, spec.shape[1:]) for spec in model.outputs] == [("raw_scores", (1, 6)), ("raw_boxes", (6, 4))]
    assert set(model.trainable_names) == {"box_weight", "score_weight"}
    model.export(tmp_path / "cut.onnx")
    assert_near(run_onnxruntime(tmp_path / "cut.onnx", normal(5, 6, 2))[1], normal(5, 6, 2) @ normal(2, 4))


def test_a_cut_tensor_has_the_type_that_the_file_computes():
    source = detector(*ENDINGS["names of classes"][:2], strings=True)
    assert Model.load(source.SerializeToString(), outputs="place")(normal(3, 6, 2)).dtype == np.int64


def test_a_classifier_of_strings_gives_its_probabilities():
    source = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        main (float[n, 2] x) => (string[n] label, seq(map(string, float[])) table) {
        label, scores = ai.onnx.ml.LinearClassifier <coefficients = [1.0, 2.0, -1.0, 0.5], intercepts = [0.0, 1.0],
            classlabels_strings = ["cat", "dog"], post_transform = "SOFTMAX"> (x)
        table = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "dog"]> (scores) }""").SerializeToString()
    with pytest.raises(ModelError, match="integer labels"):
        Model.load(source)
    assert suggested(source) == ["scores"]
    logits = normal(3, 2) @ np.float32([[1, -1], [2, 0.5]]) + np.float32([0, 1])
    assert_near(Model.load(source, outputs="scores")(normal(3, 2)), np.exp(logits) / np.exp(logits).sum(1)[:, None])


def test_nothing_is_suggested_where_nothing_comes_before():
    with pytest.raises(ModelError, match="Unique") as refusal:
        Model.load(model_of("(float[n] x) => (float[k] y) { u = Unique(x) y = Relu(u) }").SerializeToString())
    assert "outputs=" not in str(refusal.value)


def lite_detector():
    file = File()
    x, unused = file.input((-1, 4), name="x"), file.input((1,), np.int32, name="most")
    boxes = file.node("MatMulFusion", x, normal(4, 4))
    scores = file.node("Activation", boxes, activation_type="TANH")
    file.tensors[boxes]["name"], file.tensors[scores]["name"] = "boxes", "scores"
    return file.bytes(file.node("NonMaxSuppression", boxes, scores, unused, dtype=np.int32))


def test_an_ms_file_is_cut_before_its_ops_are_checked():
    assert suggested(lite_detector()) == ["boxes", "scores"]
    model, x = Model.load(lite_detector(), outputs=["scores"]), normal(7, 4)
    assert [spec.name for spec in model.inputs] == ["x"]
    assert_near(model(x), np.tanh(x @ normal(4, 4)))


def test_a_cut_training_graph_predicts_without_its_step():
    whole = Model.load(LITE / "lenet_momentum.ms")
    part = Model.load(LITE / "lenet_momentum.ms", outputs=whole.outputs[0].name)
    x = normal(*whole.inputs[0].shape)
    assert whole.has_stored_loss and not part.has_stored_loss
    assert_near(part(x), whole(x))


@pytest.mark.parametrize(
    "source", [detector("int64[k, 3] kept", NMS).SerializeToString(), lite_detector()], ids=["onnx", "ms"]
)
def test_wrong_names(source):
    with pytest.raises(ValueError, match=r"outputs: the model computes no tensor 'rboxes'. Did you mean '\w*boxes'"):
        Model.load(source, outputs=["rboxes"])
    with pytest.raises(ValueError, match="outputs: expected at least one name"):
        Model.load(source, outputs=[])
    with pytest.raises(TypeError, match="outputs"):
        Model.load(source, outputs=[0])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("old.ms", b"\x18\0\0\0" + bytes(60)),
        ("model.bin", b"\x1c\0\0\0\0\0\x12\0" + bytes(60)),
        ("a.ms", b"\x44\1" * 40),
    ],
    ids=["zeros", "another suffix", "by its suffix"],
)
def test_an_ms_file_without_an_identifier_is_refused_as_such(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelError, match=r"identifier MSL2.*MindSpore Lite"):
        dispatch.read(tmp_path / name)


def test_a_report_counts_the_file_of_weights_that_it_wrote(tmp_path, monkeypatch):
    source = model_of("(float[n, 200] x) => (float[n, 100] y) { y = MatMul(x, w) }", w=normal(200, 100))
    model, path = Model.load(source.SerializeToString()), tmp_path / "out.onnx"
    with monkeypatch.context() as patch:
        patch.setattr(limits, "FILE_BYTES", 50_000)
        assert model.export(path).size == path.stat().st_size + 80_000
    assert model.export(path).size == path.stat().st_size > 80_000
