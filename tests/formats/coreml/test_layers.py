"""Every op that has layers, against the op's own definition."""

import numpy as np
import pytest

from mstrain.errors import ModelError
from mstrain.formats import coreml
from mstrain.formats.coreml.table import WRITERS
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Builder, Ref, TensorSpec
from mstrain.graph.enums import Activation, PadMode
from mstrain.ops import OPS
from tests.formats.coreml import evaluator
from tests.helpers import run_graph
from tests.passes.random_graphs import FLOAT, NCHW, Net, RandomNet

OIS = {"filter_layout": "ois", **NCHW}


def values(net, *shape, low=-1.0):
    return net.constant(np.random.default_rng(len(net.tensors)).uniform(low, 1, shape))


def size(net, axis):
    return net.add("Slice", net.add("Shape", "x"), starts=(axis,), ends=(axis + 1,))


def whole(net):
    return net.add("Cast", net.add("Mul", "x", net.constant(9.0)), dtype=np.int32)


def arithmetic(net):
    positive, other = net.add("Abs", "x"), values(net, 5, low=0.2)
    a, b = net.add("Greater", "x", other), net.add("Less", "x", net.constant(0.1))
    unary = (
        "Identity Neg Square Exp Expm1 Reciprocal Ceil Floor Sign Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Atanh Erf"
    )
    yield from (net.add(op, "x") for op in [*unary.split(), "IsNaN", "IsFinite"])
    yield from (net.add(op, positive) for op in ("Sqrt", "Rsqrt", "Log", "Log1p"))
    yield net.add("Acosh", net.add("Exp", positive))
    binary = "Add AddN Sub Mul Div Maximum Minimum FloorDiv FloorMod Mod PRelu Equal NotEqual LessEqual GreaterEqual"
    yield from (net.add(op, "x", other) for op in binary.split())
    yield from (net.add(op, whole(net), net.constant(-4)) for op in ("Div", "FloorDiv", "FloorMod", "Mod"))
    yield from (net.add(op, a, b) for op in ("And", "Or", "Xor"))
    yield from (net.add("Not", a), net.add("Where", a, "x", other), net.add("Pow", positive, other))
    yield net.add("Round", net.add("Div", net.add("CastLike", whole(net), "x"), net.constant(2.0)))
    yield from (
        net.add("Clip", "x", "", other),
        net.add("Dropout", "x", rate=0.5),
        net.add("Cast", whole(net), dtype=bool),
    )
    yield net.add("Add", net.constant([[[[[1.0]]]]]), "x")
    scale, zero = values(net, 4, low=0.1), net.constant(np.int8([1, 0, -2, 3]))
    yield net.add("FakeQuantize", "x", scale, zero, low=-3, high=3)
    yield net.add("Dequantize", net.add("Quantize", "x", scale, zero, low=-3, high=3, dtype=np.int8), scale)
    wide = net.add("Mul", "x", net.constant(8.0))
    yield from (net.add("Activation", wide, kind=kind, alpha=0.3, beta=0.6) for kind in Activation)


def reductions(net):
    yield from (net.add(op, "x", axis=1) for op in ("Softmax", "LogSoftmax", "ArgMax"))
    yield net.add("ArgMin", "x", axis=-1, keepdims=True)
    yield from (net.add("Reduce", "x", kind=kind, axes=(1, -1)) for kind in ("sum", "mean", "max", "min", "prod"))
    yield from (
        net.add("Reduce", net.add("Cast", whole(net), dtype=bool), kind=kind, axes=(1,)) for kind in ("all", "any")
    )
    yield from (net.add("Reduce", "x", kind="max"), net.add("LogSumExp", "x", axes=(2,)))
    yield from (net.add("Norm", "x", order=order, axes=(1,), keepdims=True) for order in (1, 2))
    yield from net.add_many("TopK", 2, "x", count=2, axis=1, largest=False)
    yield net.add("Accumulate", "x", kind="sum", axis=2, exclusive=True, reverse=True)


def products(net):
    yield net.add("MatMul", "x", values(net, 5, 3), values(net, 3))
    yield net.add("MatMul", "x", values(net, 3, 5), values(net, 4, 1, 3), transpose_b=True)
    yield from (net.add("MatMul", "x", "x", **{flag: True}) for flag in ("transpose_a", "transpose_b"))
    yield from (
        net.add("MatMul", "x", values(net, 5)),
        net.add("MatMul", values(net, 5), net.add("Transpose", "x", perm=(0, 1, 3, 2))),
    )
    yield from (
        net.add("Einsum", "x", "x", equation=text) for text in ("bhtd,bhsd->bths", "...td,...td->...", "bchw,bchw->hb")
    )
    yield from (
        net.add("Einsum", "x", values(net, 4, 3), equation="bchw,co->bohw"),
        net.add("Einsum", "x", equation="dcba"),
    )


def shapes(net):
    yield from (net.add("Flatten", "x", axis=3), net.add("Shape", "x"), net.add("Transpose", "x"))
    yield net.add("Squeeze", net.add("Unsqueeze", "x", axes=(-2,)), axes=(3,))
    yield net.add("Reshape", "x", shape=(0, 2, -1), copy_zeros=True)
    yield net.add("Reshape", "x", shape=Ref(net.add("Concat", size(net, 2), net.constant([-1, 5]), axis=0)))
    yield from net.add_many("Split", 2, net.add("Concat", "x", "x", axis=-1), axis=3, sizes=(3, 7))
    yield from net.add_many("Split", 3, "x", axis=-1, count=3)
    yield net.add("Slice", "x", starts=(9, 1, -1), ends=(-99, 2**31 - 1, 1), axes=(1, 2, 3), steps=(-1, 2, -2))
    yield net.add("Slice", values(net, 300, 2), starts=(1,), ends=Ref(size(net, 2)))
    yield from (net.add("Pad", "x", pads=(2, 1, -1, 2), axes=(1, 3), mode=mode) for mode in PadMode)
    yield from (
        net.add("Pad", "x", net.constant(0.5), pads=(0, 0, 1, 2, 0, 0, 2, 0), mode=x)
        for x in ("constant", "reflect", "edge")
    )
    yield from (
        net.add("Expand", values(net, 4, 1, 1), shape=Ref(net.add("Shape", "x"))),
        net.add("Expand", "x", shape=(2, 1, 1, 1, 1)),
    )
    yield net.add("Expand", net.add("Reduce", "x", kind="sum", axes=(0, 2)), shape=(3, 1, 1))
    yield from (
        net.add("Tile", "x", repeats=(2, 1, 1, 1, 2)),
        net.add("Tile", values(net, 2), repeats=Ref(size(net, 2))),
    )
    yield net.add("Range", start=1, limit=Ref(net.add("Squeeze", size(net, 2))), delta=2)
    picks = net.add("Mod", whole(net), net.constant(4))
    yield from (net.add("Gather", "x", net.constant(-1), axis=2), net.add("Gather", values(net, 4, 2), picks))
    yield from (
        net.add("GatherElements", "x", picks, axis=1),
        net.add("GatherND", "x", net.constant([[0, -1], [-1, 2]])),
    )
    yield net.add("OneHot", picks, net.constant(0.5), net.constant(2.0), depth=4, axis=1)


def convolutions(net):
    line = net.add("Reduce", "x", kind="max", axes=(3,))
    yield net.add(
        "Conv", "x", values(net, 6, 2, 3, 2), values(net, 6), groups=2, pads=((2, 1), (0, 1)), dilations=(2, 1), **OIS
    )
    yield from (net.add("Conv", "x", values(net, 2, 2, 5, 3), strides=(2, 3), pads=x) for x in ("same", "same_lower"))
    yield net.add("Conv", line, values(net, 3, 4, 2), strides=(2,), **OIS)
    for attrs in (
        {"pads": ((1, 2), (0, 1)), "strides": (2, 2), "output_pads": (1, 0), "groups": 2},
        {"strides": (3, 2), "output_pads": (2, 1), "dilations": (2, 1), "groups": 2},
        {"pads": "same", "strides": (2, 3), "groups": 2},
    ):
        yield net.add("ConvTranspose", "x", values(net, 4, 3, 3, 2), values(net, 6), **attrs, **OIS)
    yield net.add("ConvTranspose", line, values(net, 4, 3, 3), strides=(2,), **OIS)


def pools(net):
    negative = net.add("Sub", "x", net.constant(2.0))
    for attrs in ({"pads": ((1, 1), (1, 0))}, {"rounding": "ceil", "pads": ((1, 1), (0, 0))}, {"pads": "same_lower"}):
        attrs |= {"window": (3, 2), "strides": (2, 2), **NCHW}
        yield net.add("MaxPool", negative, **attrs)
        yield from (net.add("AvgPool", negative, count_pads=counts, **attrs) for counts in (False, True))


def norms(net):
    for layout, channels in (("channels_first", 4), ("channels_last", 5)):
        scale, offset, mean, var = (values(net, channels, low=0.1) for _ in range(4))
        yield net.add("BatchNorm", "x", scale, offset, mean, var, epsilon=0.01, layout=layout)
        yield net.add("BatchNorm", "x", "", "", mean, var, epsilon=0.0, layout=layout)
        yield net.add("GroupNorm", "x", scale, offset, groups=2 * (channels == 4), epsilon=0.01, layout=layout)
        yield net.add("BiasAdd", "x", offset, layout=layout)
    yield from (
        net.add("LayerNorm", "x", scale, offset, epsilon=0.01),
        net.add("LayerNorm", "x", scale, axis=2, epsilon=0.01),
    )
    yield net.add("LRN", "x", size=3, alpha=0.5, beta=0.7, bias=2.0, **NCHW)


def resizing(net):
    for mode, coordinates in (("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")):
        yield net.add("Resize", "x", scales=(1, 1, 2, 3), mode=mode, coordinates=coordinates, nearest="floor")
    for coordinates in ("align_corners", "asymmetric"):
        yield net.add("Resize", "x", sizes=(9, 3), axes=(2, 3), mode="linear", coordinates=coordinates)
    for mode in ("nearest", "linear", "cubic"):
        yield net.add("Resize", "x", scales=(1.5, 0.7), axes=(1, 3), mode=mode, antialias=mode == "linear")


FAMILIES = [arithmetic, reductions, products, shapes, convolutions, pools, norms, resizing]


def family_graph(family, shape=(2, 4, 6, 5)):
    net = Builder(["x"])
    outputs = list(family(net))
    return net.graph([TensorSpec("x", shape, FLOAT)], outputs)


def assert_evaluates_alike(graph, path, *inputs):
    coreml.write(ModelFile(graph, ()), path)
    for x in inputs:
        for name, actual, expected in zip(graph.outputs, evaluator.run_file(path, x), run_graph(graph, x), strict=True):
            assert actual.shape == (expected.shape or (1,)), name
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=name)


def uniform(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(FLOAT)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_a_dynamic_batch_and_height(family, tmp_path):
    assert_evaluates_alike(family_graph(family, ("n", 4, "h", 5)), tmp_path / "m.mlmodel", uniform(3, 4, 7, 5))


@pytest.mark.parametrize("family", [shapes, convolutions, pools, norms, resizing])
def test_with_fixed_shapes(family, tmp_path):
    assert_evaluates_alike(family_graph(family), tmp_path / "m.mlmodel", uniform(2, 4, 6, 5))


def loops(net):
    steps = net.add("Transpose", net.add("Reduce", "x", kind="max", axes=(2,)), perm=(1, 0, 2))
    for op, gates, attrs in (
        ("RNN", 1, {}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": True}),
        ("LSTM", 4, {}),
    ):
        weights = values(net, 2, gates * 3, 5), values(net, 2, gates * 3, 3), values(net, 2, gates * 6)
        yield from net.add_many(op, 2 + (op == "LSTM"), steps, *weights, direction="bidirectional", **attrs)
    body = Net(state=(5,), row=(2, 5))
    state = body.add("Mul", body.add("Add", "state", body.add("Reduce", "row", kind="sum", axes=(0,))), values(body, 5))
    yield from net.add_many(
        "Scan", 2, values(net, 5), steps, body=body.done(state, "row"), carried=1, sequences=1, reverse=True
    )
    branch = Net(x=(2, 4, 6, 5))
    branches = {"then_branch": branch.done(branch.add("Neg", "x")), "else_branch": branch.done("x")}
    for op in ("Less", "Greater"):
        yield net.add("If", net.add(op, net.add("Reduce", "x", kind="sum"), net.constant(0.0)), "x", **branches)


def test_loops_and_branches_are_written_out(tmp_path):
    assert_evaluates_alike(family_graph(loops, ("n", 4, 6, 5)), tmp_path / "m.mlmodel", uniform(2, 4, 6, 5))


def test_every_op_with_layers_is_tested():
    assert {node.op for family in FAMILIES for node in family_graph(family).nodes} | {"If"} >= set(WRITERS) <= set(OPS)


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs(seed, tmp_path):
    assert_evaluates_alike(RandomNet(seed).grow(20).replace(types={}), tmp_path / "m.mlmodel", uniform(2, 4, 2, 3))


def test_a_ceil_mode_average_counts_only_the_cells_that_are_there(tmp_path):
    graph = family_graph(
        lambda net: [net.add("AvgPool", "x", window=(2, 2), strides=(2, 2), rounding="ceil", count_pads=True)],
        (1, 3, 3, 1),
    )
    coreml.write(ModelFile(graph, ()), tmp_path / "m.mlmodel")
    (y,) = evaluator.run_file(tmp_path / "m.mlmodel", np.arange(9.0).reshape(1, 3, 3, 1))
    assert y.squeeze().tolist() == [[2, 3.5], [6.5, 8]]


def test_all_that_is_declined_is_named_and_nothing_is_written(tmp_path):
    def family(net):
        yield net.add("Accumulate", "x", kind="prod", axis=1, name="growth")
        yield net.add("Det", net.add("MatMul", "x", "x", transpose_b=True), name="volume")

    with pytest.raises(ModelError, match=r"(?s)'growth' \(Accumulate\).*running products.*'volume' \(Det\)"):
        coreml.write(ModelFile(family_graph(family), ()), tmp_path / "m.mlmodel")
    assert not list(tmp_path.iterdir())
