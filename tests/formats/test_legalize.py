"""Legalising, and the decompositions of every op that Core ML lacks."""

import numpy as np
import pytest

from mstrain import ModelError
from mstrain.formats import dispatch
from mstrain.formats.decompositions.layouts import Layouts
from mstrain.formats.legalize import WriterTable, legalize
from mstrain.graph import Builder, TensorSpec
from mstrain.graph.enums import FilterLayout, Layout
from mstrain.ops import OPS
from mstrain.passes.analysis.sizes import infer_sizes
from tests.formats.coreml import evaluator
from tests.formats.onnx.files import normal
from tests.helpers import op_types, run_graph
from tests.ops.rows import FORWARD
from tests.passes.random_graphs import Net


def legalized(graph, ops):
    table = WriterTable(Layouts(Layout.CHANNELS_LAST, FilterLayout.OSI))
    table.register(*ops.split())(print)
    return legalize(graph, table, infer_sizes(graph))


def test_parts_are_decomposed_in_turn_under_the_names_of_the_source():
    net = Net(x=(2, 3))
    graph = net.done(net.add("Exp", net.add("Norm", "x", axes=(1,), name="length", output="norm")))
    legal, reasons = legalized(graph, "Mul Reduce Sqrt Exp")
    assert (op_types(legal), reasons) == (["Mul", "Reduce", "Sqrt", "Exp"], {})
    assert legal.producers["norm"].name == "length" and legal.nodes[-1] is graph.nodes[-1]
    x = normal(2, 3)
    np.testing.assert_allclose(run_graph(legal, x)[0], np.exp(np.linalg.norm(x, axis=1)), rtol=1e-6)
    assert legalized(legal, "Mul Reduce Sqrt Exp")[0] is legal


def test_a_node_with_a_part_that_the_format_lacks_stays_whole():
    net = Net(x=(2, 3))
    graph = net.done(net.add("Tan", "x"), net.add("Neg", "x"), net.add("LogSumExp", "x"))
    legal, reasons = legalized(graph, "Mul Sub Div Reduce Exp")
    assert op_types(legal) == ["Tan", "Mul", "LogSumExp"]
    assert {node.op: reason for node, reason in reasons.items()} == {
        "Tan": "the format has no op like Sin",
        "LogSumExp": "the format has no op like Log",
    }


def test_subgraphs_are_legalized():
    side, net = Net(x=(2, 3)), Net(x=(2, 3))
    branches = {"then_branch": side.done(side.add("Square", "x")), "else_branch": side.done("x")}
    is_positive = net.add("Greater", net.add("Reduce", "x", kind="sum"), net.constant(0.0))
    legal, _ = legalized(net.done(net.add("If", is_positive, "x", **branches)), "Reduce Greater If Mul")
    assert op_types(legal.nodes[-1].attrs["then_branch"]) == ["Mul"]


@pytest.mark.parametrize(
    "equation", ["abcd,ace->bed", "abcd,cdef->abef", "abcd,dbe,ef->fa", "abcd,ab->cb", "...cd,...ce->...de"]
)
def test_einsum_with_dynamic_sizes(equation):
    lengths = dict(zip("abcdef", (2, 3, 4, 5, 6, 7)))
    terms = equation.replace("...", "ab").partition("->")[0].split(",")
    specs = [TensorSpec(f"x{index}", tuple(term), np.dtype("f4")) for index, term in enumerate(terms)]
    builder = Builder()
    graph = builder.graph(specs, [builder.add("Einsum", *(spec.name for spec in specs), equation=equation)])
    legal, reasons = legalized(graph, "MatMul Mul Reduce Transpose Reshape Unsqueeze Shape Gather Concat")
    arrays = [normal(*map(lengths.get, term)) for term in terms]
    assert not reasons
    np.testing.assert_allclose(run_graph(legal, *arrays)[0], np.einsum(equation, *arrays), atol=1e-4)


ROWS = [row for row in FORWARD if any(value is not None for value in row.inputs)]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.op)
def test_core_ml_computes_each_op_or_refuses_it_by_name(row, tmp_path):
    stored = {*OPS[row.op].weights, *OPS[row.op].statistics} - {0}
    file = row.file(stored=stored)
    arrays = [value for index, value in enumerate(row.inputs) if value is not None and index not in stored]
    try:
        dispatch.write(file, tmp_path / "m.mlmodel")
    except ModelError as error:
        assert f"({row.op})" in str(error)
        return
    results = evaluator.run_file(tmp_path / "m.mlmodel", *arrays)
    for found, expected in zip(results, run_graph(file.graph, *arrays), strict=True):
        np.testing.assert_allclose(found, np.atleast_1d(expected), rtol=1e-4, atol=1e-4)
