import json
import shutil
import subprocess

import pytest

from mstrain.graph.draw import to_dot
from mstrain.ops import OPS
from tests.passes.random_graphs import Net

AWKWARD = 'a" ]; x -> y [label="\\N &lt; <b>\\'


def drawn():
    branch = Net(x=(2, 4, 5, 5))
    net = Net(**{AWKWARD: (2, 3, 5, 5)})
    y = net.add("MaxPool", net.conv(AWKWARD, 4, name="two\nlines"), window=(1, 1))
    same = branch.done(branch.relu("x"))
    y = net.add("If", net.constant(True), y, then_branch=same, else_branch=same)
    graph = net.done(y, updates={net.weights[1]: net.add("Neg", net.weights[1])})
    return to_dot(graph, {name: op.defaults for name, op in OPS.items()})


def test_layouts_shapes_and_dtypes_are_shown():
    text = drawn()
    for part in ("layout=channels_first", "filter_layout=ois", "layout=channels_last", "float32[2, 4, 5, 5]", "dashed"):
        assert part in text
    assert text.count("subgraph cluster_") == 2


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_shows_names_as_text():
    done = subprocess.run(["dot", "-Tjson"], input=drawn(), capture_output=True, text=True, check=True)
    shown = [item.get("text") for part in json.loads(done.stdout)["objects"] for item in part["_ldraw_"]]
    assert AWKWARD in shown
    assert "two\\nlines" in shown
