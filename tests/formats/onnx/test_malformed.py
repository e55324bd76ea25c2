import numpy as np
import onnx
import pytest
from onnx import helper

from mstrain import Model, ModelError
from mstrain.graph import limits
from tests.formats.onnx.files import load, model_of, normal
from tests.formats.onnx.mutations import load_or_refuse, mutated, originals
from tests.formats.onnx.test_reader import ints, unary

FAULTS = [
    ("y = Neg(b)  b = Neg(y)", "cyclic"),
    ("y = Neg(absent)", "nothing defines the value 'absent'"),
    ("y = Neg(x)  y = Abs(x)", "'y' is defined twice"),
    ("z = Neg(x)", "output 'y': nothing defines"),
    ("y = Relu <leak = 1> (x)", "the attribute 'leak' is unknown"),
    ("y = LeakyRelu <alpha = 1> (x)", "alpha: expected the type FLOAT, got INT"),
    ("y = Mish <leak = 1> (x)", "leak"),
    ("y = Add(x, k)", "one type, got float32 and int32"),
    ("y = Conv(x)", "expected at least 2 inputs, got 1"),
    ("y = Add(x, x, x)", r"node 'y' \(Add\)"),
    ("y, z = Relu(x)", "expected at most 1 outputs, got 2"),
    ("y = Concat(x, x)", "'axis'"),
    ("y = Reshape(x, k)", r"node 'y' \(Reshape\)"),
    ("y = MaxPool <kernel_shape = [9, 9]> (x)", "does not fit"),
    ("y = MaxPool <kernel_shape = [2, 2], strides = [0, 1]> (x)", "strides: expected 2 positive numbers"),
    ('y = Resize <mode = "area"> (x, , , k)', "mode: expected one of"),
    ("y = Cast <to = 8> (x)", "STRING is not supported"),
    ("y = NonZero(x)", "depends on the data"),
    ("y = ConstantOfShape(vast)", "past the limit"),
    ("a = Cast <to = 7> (x)  y = Mul(a, wide)", "'wide' has integers that do not fit"),
    ("y = SequenceConstruct(x)", "output 'y': expected a tensor"),
    ("a = Foo(x)  b = Foo(a)  c = other.Bar(b)  y = Unique(c)", r"(?s)Foo.*'a' and 1 more.*other\.Bar.*Unique"),
]


@pytest.mark.parametrize(("nodes", "message"), FAULTS)
def test_a_fault_is_named(nodes, message):
    model = unary(nodes, k=ints(5), vast=ints(2**30, 2**30), wide=ints(2**40))
    with pytest.raises(ModelError, match=message):
        Model.load(model.SerializeToString())


def test_every_truncation_is_refused():
    model = model_of("(float[N, 20] x) => (float[N, 20] y) { y = MatMul(x, w) }", w=normal(20, 20))
    del model.opset_import[1:]
    data = model.SerializeToString()
    for end in range(1, len(data)):
        with pytest.raises(ModelError, match="truncated"):
            Model.load(data[:end])


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(ModelError, match=f"opset from 7 to .*got {opset}"):
        load(unary("y = Relu(x)", opset))


@pytest.mark.parametrize("kind", [onnx.TensorProto.FLOAT, onnx.TensorProto.INT4])
@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([2**20, 2**20], "past the limit"),
        ([2**15, 2**15], "too few|expected"),
        ([-1, 6], "none negative"),
        ([1] * 40, "at most"),
    ],
)
def test_a_declared_size_is_not_trusted(kind, dims, message):
    model = unary("y = MatMul(x, w)", w=normal(6, 6))
    model.graph.initializer[0].dims[:], model.graph.initializer[0].data_type = dims, kind
    with pytest.raises(ModelError, match=f"initialiser 'w': .*({message})"):
        load(model)


def with_functions(bodies):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = " ".join(f"{header} F{index} (x) => (y) {{ {body} }}" for index, body in enumerate(bodies))
    return model_of(f"(float[2] x) => (float[2] y) {{ y = local.F0(x) }} {functions}")


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(ModelError, match="nested past the limit"):
        load(with_functions(["y = local.F0(x)"]))


def test_functions_that_multiply_are_refused_before_they_are_expanded():
    bodies = [f"a = local.F{index + 1}(x)  y = local.F{index + 1}(a)" for index in range(28)]
    with pytest.raises(ModelError, match=f"limit of {limits.NODES} nodes"):
        load(with_functions([*bodies, "y = Neg(x)"]))


def test_too_many_nodes_are_refused():
    model = unary("y = Relu(x)")
    model.graph.MergeFromString(b"\x0a\x00" * (limits.NODES + 1))
    with pytest.raises(ModelError, match=f"limit of {limits.NODES} nodes"):
        load(model)


@pytest.mark.parametrize("text", ["{", "[1]", "[" * 10**5])
def test_metadata_must_be_a_json_object(text):
    model = unary("y = Relu(x)")
    helper.set_model_props(model, {"mstrain": text})
    with pytest.raises(ModelError, match="metadata"):
        load(model)


def test_mutated_files_load_or_are_refused():
    models = originals()
    loaded = [load_or_refuse(mutated(models, seed), predict=seed % 10 == 0) for seed in range(200)]
    assert 0.05 < np.mean(loaded) < 0.6
