import ast
import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import mstrain
from mstrain import cli
from mstrain.cli import main
from mstrain.data import ImageFolder
from tests.helpers import LITE

DIGITS = Path(__file__).parents[2] / "examples" / "digits.ms"


@pytest.fixture
def photos():
    digits = load_digits()
    for number, name in enumerate(["zero", "one", "two"]):
        Path("photos", name).mkdir(parents=True)
        for index, image in enumerate(digits.images[digits.target == number][:40]):
            Image.fromarray((image * 15).astype(np.uint8)).resize((24, 24)).save(f"photos/{name}/{index}.png")
    return "photos"


def dense(outputs):
    weight = onnx.numpy_helper.from_array(np.zeros((2, outputs), np.float32), "w")
    x, y = (onnx.helper.make_tensor_value_info(name, 1, ["n", size]) for name, size in (("x", 2), ("y", outputs)))
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], "dense", [x], [y], [weight])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), "dense.onnx")
    return "dense.onnx"


def table(label, count=64):
    rows = np.random.default_rng(0).normal(size=(count, 2))
    Path("rows.csv").write_text(
        "Readings\nA;B;Answer\n" + "".join(f"{a};{b};{label(a, b)}\n" for a, b in rows).replace(".", ",")
    )
    return "rows.csv"


def test_help_imports_no_numerical_library():
    code = "import sys; from mstrain.cli import arguments; arguments.parser().format_help(); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=DIGITS.parents[1]
    )
    assert not {"jax", "numpy"} & set(modules.stdout.split())


def test_the_commands_use_the_public_api_alone():
    nodes = [node for path in Path(cli.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("mstrain")}
    assert {name for name in modules if not name.startswith("mstrain.cli")} <= {
        "mstrain",
        "mstrain.callbacks",
        "mstrain.data",
        "mstrain.files",  # The one way to write a file whole or not at all.
        "mstrain.formats",  # The help lists the suffixes of its table, which holds no readers or writers.
    }


def test_a_folder_of_images_becomes_a_model_that_names_them(run, photos):
    report = run(
        "train", DIGITS, photos, "--new-head", "--normalize", "signed", "--learning-rate", 0.01, "--out", "mine.ms"
    )
    assert "normalisation: signed" in report and "Held-out accuracy: " in report
    assert run("predict", "mine.ms", "photos/two/3.png").split("\t")[:2] == ["photos/two/3.png", "two"]
    answers = run("--json", "predict", "mine.ms", "photos/zero", "photos/one/0.png")
    assert [answer["class"] for answer in answers] == ["zero"] * 40 + ["one"]

    shutil.rmtree("photos/one")
    model = mstrain.Model.load("mine.ms")
    model.compile(loss="cross_entropy", metrics=["accuracy"])
    scores = run("evaluate", "mine.ms", photos, "--json")
    assert scores == model.evaluate(ImageFolder(photos), verbose=False) and scores["accuracy"] > 0.9
    assert "trained with 'signed'" in run("predict", "mine.ms", photos, "--normalize", "unit", status=1)
    assert run("inspect", "mine.ms", "--json")["metadata"]["classes"] == ["one", "two", "zero"]


@pytest.mark.parametrize(("outputs", "names"), [(2, ("no", "yes")), (1, ("no", "yes")), (2, ("1", "2"))])
def test_classes_in_a_table(run, outputs, names):
    rows = table(lambda a, b: names[int(a > b)])
    result = run(
        "train", dense(outputs), rows, "--label", "answer", "--learning-rate", 0.1, "--out", "mine.ms", "--json"
    )
    assert result["accuracy"] > 0.9 and result["classes"] == list(names)
    Path("new.csv").write_text("b,a\n0,3\n3,0\n")
    assert [answer["class"] for answer in run("predict", "mine.ms", "new.csv", "--json")] == [names[1], names[0]]


def test_regression_resumes_to_the_same_model(run):
    command = ["train", dense(1), table(lambda a, b: 2 * a - b), "--label", "Answer", "--learning-rate", 0.1, "--json"]
    whole = run(*command, "--epochs", 60, "--out", "whole.ms")
    run(*command, "--epochs", 5, "--checkpoint", "run", "--out", "parts.ms")
    assert run(*command, "--epochs", 60, "--checkpoint", "run", "--out", "parts.ms")["history"] == whole["history"]
    assert run("evaluate", "parts.ms", "rows.csv", "--json")["mae"] < 0.05
    Path("new.csv").write_text("a,b\n1,1\n")
    assert float(run("predict", "parts.ms", "new.csv").split("\t")[1]) == pytest.approx(1, abs=0.05)


def test_chosen_columns_and_their_scales_reach_the_model(run):
    Path("rows.csv").write_text(
        "Id,a,b,label\n" + "".join(f"{row},{row**2},{row % 2},{row % 2}\n" for row in range(10))
    )
    command = ["train", dense(2), "rows.csv", "--out", "mine.ms", "--epochs", 1]
    assert "'Id', 'a', 'b'. The label is 'label'. Name each feature with --column" in run(*command, status=1)
    command += ["--column", "a", "--column", "b"]
    assert "normalisation: none" in run(*command, "--normalize", "none")
    recorded = run(*command, "--standardize", "--json")["table"]
    assert recorded == run("inspect", "mine.ms", "--json")["metadata"]["table"]
    assert recorded["columns"] == ["a", "b"] and recorded["mean"][0] != np.mean(np.arange(10) ** 2)


def test_evaluate_and_predict_take_a_files_test_split(run):
    x, y = np.zeros((8, 2), np.float32), np.zeros(8, int)
    np.savez("both.npz", x_train=x, y_train=y, x_test=x[:3], y_test=y[:3] + 1)
    assert run("evaluate", dense(2), "both.npz", "--json")["accuracy"] == 0
    assert len(run("predict", "dense.onnx", "both.npz", "--json")) == 3


def test_a_training_graph_keeps_its_own_step(run):
    model = mstrain.Model.load(LITE / "mlp_adam.ms")
    x = np.random.default_rng(0).random((16, *model.inputs[0].shape[1:]), np.float32)
    np.savez("data.npz", x=x, y=np.arange(16) % 2)
    result = run(
        "train", LITE / "mlp_adam.ms", "data.npz", "--epochs", 2, "--validation-split", 0, "--out", "mine.ms", "--json"
    )
    assert result["history"]["loss"] == pytest.approx(model.fit(x, np.arange(16) % 2, epochs=2, verbose=False)["loss"])


def test_inspect_and_convert(run):
    assert "conv1.weight" in run("inspect", DIGITS, "--dot", "graph.dot")
    assert Path("graph.dot").read_text().startswith("digraph")
    plain, small = (
        run("convert", DIGITS, "out.onnx", *more, "--json")["bytes"] for more in ([], ["--quantize", "int8"])
    )
    assert small == Path("out.onnx").stat().st_size < plain / 2


def test_errors_are_one_line_and_come_before_training(run, photos):
    Path("junk.ms").write_text("junk")
    for arguments, message in [
        (["inspect", "absent.ms"], "absent.ms: No such file"),
        (["inspect", "junk.ms"], "junk.ms"),
        (["train", DIGITS, photos, "--out", "mine.ms"], "3 classes and the model 10 outputs. Train with --new-head"),
        (["train", DIGITS, photos, "--new-head", "--out", "no/mine.ms"], "a folder that exists"),
        (["train", DIGITS, photos, "--new-head", "--out", "mine.h5"], ".h5"),
        (["train", DIGITS, photos, "--new-head", "--trainable", "layer4.*", "--out", "mine.ms"], "layer4.*"),
        (["evaluate", DIGITS, photos, "--label", "kind"], "--label does not apply"),
        (["evaluate", dense(1), table(max)], "--label"),
        (["evaluate", dense(1), table(max), "--label", "answer", "--batch-size", 0], "error: --batch-size: expected"),
        (["inspect", dense(1), "--dot", "dense.onnx"], "would replace the model"),
        (["predict", DIGITS, "\x1b[2J\n.png"], "\\x1b[2J"),
    ]:
        assert message in run(*arguments, status=1)
    assert sorted(path.name for path in Path().iterdir()) == ["dense.onnx", "junk.ms", "photos", "rows.csv"]


def test_a_wrong_argument_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "model.ms"])
    assert capsys.readouterr().err.count("\n") == 1


def parsed(graph, **tensors):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}')
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(value), name) for name, value in tensors.items()
    )
    onnx.save(proto, "model.onnx")
    return "model.onnx"


def test_a_windows_pipe_takes_any_class_name(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", pipe)
    np.save("x.npy", np.zeros((1, 2), np.float32))
    assert main(["predict", dense(2), "x.npy", "--class", "\u732b \xe9", "--class", "dog"]) == 0
    assert pipe.buffer.getvalue().split(b"\t")[1] == b"\\u732b \xe9"


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("y = LogSoftmax(z)", []),
        ("p = Softmax(z) y = Clip(p, low, high)", []),
        ("p = Softmax(z) y = Det(p)", ["--outputs", "p"]),
    ],
)
def test_probabilities_are_those_of_the_logits(run, ending, options):
    model = parsed(f"g (float[n,2] x) => (float[n,2] y) {{ z = MatMul(x, w) {ending} }}", w=np.eye(2), low=1e-7, high=1)
    np.save("x.npy", np.log(np.float32([[1, 3]])))
    assert run("predict", model, "x.npy", *options).split() == ["x.npy:1", "1", "0.750"]


def test_an_output_in_doubt_asks_what_it_holds(run):
    graph = "g (float[n,2] x) => (float[n,2] y) { z = MatMul(x, w) y = Clip(z, low, high) }"
    model = parsed(graph, w=np.eye(2), low=0, high=1)
    np.savez("d.npz", x=np.float32([[0.6, 0.8]]), y=[1])
    assert run("predict", model, "d.npz").split()[1:] == ["1", "?"]
    assert run("predict", model, "d.npz", "--scores", "probabilities").split()[1:] == ["1", "0.800"]
    assert "--scores" in run("evaluate", model, "d.npz", status=1)
    loss = run("evaluate", model, "d.npz", "--scores", "logits", "--json")["loss"]
    assert loss == pytest.approx(np.logaddexp(0.6, 0.8) - 0.8, rel=1e-4)


def test_a_new_head_learns_a_class_for_each_pixel(run):
    graph = "g (float[n,3,h,w] x) => (float[n,5,h,w] y) { f = Conv(x, body) y = Conv(f, last, bias) }"
    model = parsed(graph, body=2 * np.eye(3)[..., None, None], last=np.ones((5, 3, 1, 1)), bias=np.zeros(5))
    masks = np.random.default_rng(0).integers(3, size=(8, 4, 6))
    x = np.float32(np.moveaxis(np.eye(3)[masks], -1, 1))
    np.savez("masks.npz", x=x, y=np.where(np.arange(6) == 0, 255, masks))
    command = ["train", model, "masks.npz", "--new-head", "--learning-rate", 0.3, "--out", "mine.onnx", "--json"]
    assert "--ignore-label 255" in run(*command, status=1)
    assert run(*command, "--ignore-label", 255, "--trainable", "!*.bias")["val_accuracy"] == 1
    trained = mstrain.Model.load("mine.onnx").get_weights()
    assert (trained["body"][..., 0, 0] == 2 * np.eye(3)).all()
    answer = run("predict", "mine.onnx", "masks.npz", "--json")[0]
    assert answer["classes"] == masks[0].astype(str).tolist()
    assert f"\t1 {(masks[0] == 1).mean():.1%}" in run("predict", "mine.onnx", "masks.npz").splitlines()[0]


def test_a_tables_doubts_are_settled_by_options(run):
    Path("rows.csv").write_text("2019,2020,kind\n1.5,7,a\n4.5,2,b\n3,3,a\n2,9,b\n7,1,c\n")
    assert "--header or --no-header" in run("evaluate", dense(2), "rows.csv", status=1)
    assert "rarest is 'c', with 1 of the labels: see rows.csv, row 6" in run(
        "evaluate", dense(2), "rows.csv", "--header", status=1
    )


def test_recorded_scales_reach_a_file_of_arrays(run):
    x = np.random.default_rng(0).normal(500, 20, (32, 2))
    np.savez("rows.npz", x=x, y=x[:, 0] > 500)
    run("train", dense(2), "rows.npz", "--standardize", "--validation-split", 0, "--epochs", 1, "--out", "mine.onnx")
    np.save("scaled.npy", (x - x.mean(0)) / x.std(0))
    raw, scaled = (
        run("predict", "mine.onnx", *data, "--json") for data in (["rows.npz"], ["scaled.npy", "--no-standardize"])
    )
    np.testing.assert_allclose([row["output"] for row in raw], [row["output"] for row in scaled], atol=1e-7)
