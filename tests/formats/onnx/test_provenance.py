"""The marks that PyTorch's exporters leave, in files that are built as those write them."""

import numpy as np
import pytest
from onnx import helper

from mstrain import Model
from mstrain.session.fitting import migration
from mstrain.session.fitting.checkpoints import Checkpoint
from tests.formats.onnx.files import assert_near, model_of, normal, run_onnxruntime

ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)


def exported(text, modules, parameters, buffers=(), folded=None, **tensors):
    """A file of the newer exporter, whose nodes belong to `modules`."""
    proto = model_of(text, **tensors)
    kinds = dict.fromkeys(parameters, "PARAMETER") | dict.fromkeys(buffers, "BUFFER")
    lines = (f"p_{index}: {kind} target='{target}'" for index, (target, kind) in enumerate(kinds.items()))
    proto.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value="\n".join(lines))
    for index, (node, module) in enumerate(zip(proto.graph.node, modules, strict=True)):
        node.name = f"node_{index}"
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", module, node.op_type]))
    for name, sources in (folded or {}).items():
        proto.graph.value_info.append(helper.make_tensor_value_info(name, 1, tensors[name].shape))
        proto.graph.value_info[-1].metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=repr(sources))
    return proto


def loaded(proto, x):
    model = Model.load(proto.SerializeToString())
    assert_near(model(x), run_onnxruntime(proto, x)[0])
    return model


def test_the_signature_tells_parameters_from_buffers():
    text = "(float[N, 4] x) => (float[N, 3] y) { a = MatMul(x, val_1)  b = MatMul(a, val_2)  y = Mul(b, exp) }"
    folded = {"val_1": ["projection"], "val_2": ["fc.weight"], "exp": ["logit_scale"]}
    tensors = {"val_1": normal(4, 5), "val_2": normal(5, 3), "exp": np.float32(14.3)}
    proto = exported(text, ["", "fc", ""], ["fc.weight", "logit_scale"], ["projection"], folded, **tensors)
    model = loaded(proto, normal(2, 4))
    assert model.trainable_names == ("val_2", "exp")
    model.compile("sgd", "mse", trainable="logit_scale")
    assert model.trainable_names == ("exp",)


def test_merged_tensors_are_taken_apart():
    text = """(float[N, 4] x) => (float[N, 4] y) {
        a = BatchNormalization(x, "bn.weight", "bn.bias", "bn.bias", "bn.weight")
        y = LayerNormalization(a, "bn.weight", "bn.bias") }"""
    parameters, statistics = ("bn.weight", "bn.bias", "ln.weight", "ln.bias"), ("bn.running_mean", "bn.running_var")
    proto = exported(text, ["bn", "ln"], parameters, statistics, **{"bn.weight": ONES, "bn.bias": ZEROS})
    model = loaded(proto, normal(2, 4))
    model.compile("sgd", "mse")
    assert (model.trainable_names, model.statistic_names) == (parameters, statistics)

    del proto.graph.metadata_props[:]
    model = loaded(proto, normal(2, 4))
    model.compile("sgd", "mse")
    assert (model.trainable_names, len(model.statistic_names)) == (parameters[:2], 2)


def test_a_bias_that_was_dropped_for_being_zero_comes_back():
    text = '(float[N, 4] x) => (float[N, 3] y) { y = Gemm <transB = 1> (x, "fc.weight") }'
    model = loaded(exported(text, ["fc"], ["fc.weight", "fc.bias"], **{"fc.weight": normal(3, 4)}), normal(2, 4))
    assert {name: value.shape for name, value in model.get_weights().items()} == {"fc.weight": (3, 4), "fc.bias": (3,)}


def test_a_token_that_was_repeated_for_the_batch_is_one_weight():
    text = "(float[3, 2, 4] x) => (float[3, 3, 4] y) { y = Concat <axis = 1> (expand, x) }"
    for token in (normal(1, 1, 4), np.zeros((1, 1, 4), np.float32)):
        proto = exported(text, [""], ["token"], folded={"expand": ["token"]}, expand=token.repeat(3, 0))
        model = loaded(proto, normal(3, 2, 4))
        np.testing.assert_array_equal(model.get_weights()["expand"], token)
        assert model(normal(5, 2, 4)).shape == (5, 3, 4)


def test_a_learnt_number_is_not_taken_for_a_coefficient():
    text = "(float[N, 4] x) => (float[N, 4] y) { a = Mul(x, beta)  b = Sigmoid(a)  y = Mul(x, b) }"
    assert loaded(exported(text, [""] * 3, ["beta"], beta=np.float32(1)), normal(2, 4)).trainable_names == ("beta",)


def test_the_older_exporter_keeps_literals_apart_even_when_simplified():
    text = """(float[N, 4] x) => (float[N, 3] y) {
        a = MatMul(x, "/Constant_output_0")  b = MatMul(a, "fc.weight")
        c = Mul(b, "/Constant_1_output_0")  y = Div(c, tau) }"""
    tensors = {"/Constant_output_0": normal(4, 5), "fc.weight": normal(5, 3), "/Constant_1_output_0": np.float32(0.3)}
    proto = model_of(text, tau=np.float32(0.07), **tensors)
    proto.graph.name = "main_graph"
    for index, node in enumerate(proto.graph.node):
        node.name = f"/{node.op_type}_{index}"
    assert loaded(proto, normal(2, 4)).trainable_names == ("fc.weight", "tau")


def test_weights_that_were_saved_with_merged_tensors_load_whole(tmp_path):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        a = LayerNormalization(x, "first.weight")  y = LayerNormalization(a, "first.weight") }"""
    proto, trained = (
        exported(text, ["first", "second"], ["first.weight", "second.weight"], **{"first.weight": scale})
        for scale in (ONES, normal(4))
    )
    model, x = Model.load(proto.SerializeToString()), normal(2, 4)
    np.savez(tmp_path / "old.npz", **{"first.weight": normal(4)})
    model.load_weights(tmp_path / "old.npz")
    assert_near(model(x), run_onnxruntime(trained, x)[0])

    model.compile("sgd", "mse", trainable="first.*")
    model.save_weights(tmp_path / "new.npz", trainable_only=True)
    fresh = Model.load(proto.SerializeToString())
    fresh.load_weights(tmp_path / "new.npz")
    np.testing.assert_array_equal(fresh.get_weights()["second.weight"], ONES)


def test_a_token_that_was_saved_for_each_example_loads_if_the_copies_agree(tmp_path):
    text = "(float[3, 2, 4] x) => (float[3, 3, 4] y) { y = Concat <axis = 1> (expand, x) }"
    proto = exported(text, [""], ["token"], folded={"expand": ["token"]}, expand=np.zeros((3, 1, 4), np.float32))
    model = Model.load(proto.SerializeToString())
    np.savez(tmp_path / "same.npz", expand=normal(1, 1, 4).repeat(3, 0))
    model.load_weights(tmp_path / "same.npz")
    np.testing.assert_array_equal(model.get_weights()["expand"], normal(1, 1, 4))
    np.savez(tmp_path / "apart.npz", expand=normal(3, 1, 4))
    with pytest.raises(ValueError, match="expected shape"):
        model.load_weights(tmp_path / "apart.npz")


def test_a_first_version_checkpoint_that_trained_a_merged_tensor_is_refused():
    text = """(float[N, 4] x) => (float[N, 4] y) {
        a = LayerNormalization(x, "first.weight")  y = LayerNormalization(a, "first.weight") }"""
    proto = exported(text, ["first", "second"], ["first.weight", "second.weight"], **{"first.weight": ONES})
    model = Model.load(proto.SerializeToString())
    model.compile("sgd", "mse", trainable="first.weight")
    state = {"identity": {"trainable": ["first.weight"]}, "variables": {"first.weight": normal(4)}}
    with pytest.raises(ValueError, match="one tensor for several layers"):
        migration.upgraded(Checkpoint(version=1, state=state), model._session, {})
