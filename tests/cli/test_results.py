import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from mstrain.cli import main
from tests.cli.test_commands import DIGITS, parsed

RNG = np.random.default_rng(0)


def linear(rows, classes, batch="n"):
    x, weight = RNG.normal(size=(rows, 4)).astype(np.float32), RNG.normal(size=(4, classes))
    np.save("x.npy", x)
    return parsed(
        f"g (float[{batch},4] x) => (float[{batch},{classes}] y) {{ y = MatMul(x, w) }}", w=weight
    ), x @ weight


@pytest.mark.parametrize("batch", ["n", 5])
def test_every_kind_of_file_holds_the_answers(run, batch):
    model, logits = linear(300, 3, batch)
    for suffix in ("csv", "tsv", "txt", "json", "jsonl", "npy"):
        assert run("predict", model, "x.npy", "--out", f"out.{suffix}", "--json")["examples"] == 300
    np.testing.assert_allclose(np.load("out.npy"), logits, atol=1e-5)
    assert Path("out.txt").read_text() == run("predict", model, "x.npy")
    printed = run("predict", model, "x.npy", "--json")
    assert json.loads(Path("out.json").read_text()) == printed
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == printed
    for name, delimiter in (("out.csv", ","), ("out.tsv", "\t")):
        rows = list(csv.DictReader(Path(name).read_text().splitlines(), delimiter=delimiter))
        assert [(int(row["example"]), int(row["class"])) for row in rows] == list(enumerate(logits.argmax(1), 1))
        np.testing.assert_allclose([float(row["probability"]) for row in rows], softmax(logits, 1).max(1), atol=1e-5)


def test_several_outputs_get_columns_of_their_own(run):
    model = parsed(
        "g (float[n,2] x) => (float[n,2] box, float[n,1] size) { box = Neg(x) size = MatMul(x, w) }", w=[[1], [1]]
    )
    np.save("x.npy", np.float32([[1, 2]]))
    run("predict", model, "x.npy", "--out", "out.csv")
    assert Path("out.csv").read_text() == "file,example,box_0,box_1,size\nx.npy,1,-1.0,-2.0,3.0\n"
    assert "box, size with --outputs" in run("predict", model, "x.npy", "--out", "out.npy", status=1)


@pytest.mark.parametrize("out", [[], ["--out", "out.npy"]])
def test_memory_does_not_grow_with_the_results(out, capfd):
    model, logits = linear(15_000, 1000)
    np.save("few.npy", np.load("x.npy")[:8])
    assert main(["predict", model, "few.npy"]) == 0
    tracemalloc.start()
    try:
        assert main(["predict", model, "x.npy", *out]) == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < logits.size * 4 / 2
    assert len(np.load("out.npy", "r")) == 15_000 if out else capfd.readouterr().out.count("x.npy:") == 15_000


def test_a_late_fault_leaves_the_old_file(run):
    Path("photos").mkdir()
    for number in range(40):
        Image.new("L", (8, 8)).save(f"photos/{number:02}.png")
    Path("photos/99.png").write_text("damaged")
    Path("out.csv").write_text("old")
    assert "99.png" in run("predict", DIGITS, "photos", "--out", "out.csv", status=1)
    assert "99.png" in run("predict", DIGITS, "photos", status=1)
    assert sorted(path.name for path in Path().iterdir()) == ["out.csv", "photos"]
    assert Path("out.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("out", "message"), [("x.npy", "replace the input"), ("a.xlsx", ".csv"), ("no/a.csv", "folder")]
)
def test_a_wrong_file_to_write_is_refused(run, out, message):
    assert message in run("predict", linear(3, 3)[0], "x.npy", "--out", out, status=1)
