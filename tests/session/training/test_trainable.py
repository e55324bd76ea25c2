"""Roles as users meet them: in `trainable`, in the summary, and through exports."""

import dataclasses
import json

import numpy as np
import pytest
from onnx import helper

from mstrain import LoRA, Model, ModelError
from mstrain.passes.analysis.roles import Role, TensorRole
from tests.formats.onnx.files import model_of, normal
from tests.models import Sketch, compiled, examples

WEIGHTS = ("fc1.weight", "fc1.bias", "bn.weight", "bn.bias", "fc2.weight", "fc2.bias")


def network(**stated):
    s = Sketch(x=(4,))
    y = s.act(s.norm(s.dense("x", "fc1", 4, 8), "bn", 8))
    y = s.add("Mul", y, s.store("fc1.taper", np.hanning(10)[1:-1]))
    file = s.model(s.dense(y, "fc2", 8, 3)).to_file()
    return Model(dataclasses.replace(file, roles={name.replace("_", "."): role for name, role in stated.items()}))


def row(model, name):
    (line,) = (line for line in model.summary().splitlines() if f" {name} " in line)
    return " ".join(line.split())


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["fc*", "!*.bias"], ("fc1.weight", "fc2.weight")),
        (["!*.bias", "fc*"], ("fc1.weight", "fc2.weight")),
        ("!fc1.*", WEIGHTS[2:]),
        (["!bn.*", "!*.bias"], ("fc1.weight", "fc2.weight")),
        ("!fc1.taper", WEIGHTS),
        ("*", WEIGHTS),
        ("fc1.*", WEIGHTS[:2]),
        (["fc2.*", "fc1.taper"], (*WEIGHTS[4:], "fc1.taper")),
    ],
)
def test_patterns(patterns, expected):
    assert compiled(network(), trainable=patterns).trainable_names == expected


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("!fc3.*", "matches no weight"),
        ("!*", "nothing would train"),
        ("*.taper", r"only constants such as 'fc1.taper' \(a progression\)"),
        ("bn.var", "a running statistic"),
        ("!bn.var", "freeze_batch_norm=True"),
    ],
)
def test_patterns_that_are_refused(patterns, message):
    with pytest.raises(ValueError, match=message):
        compiled(network(), trainable=patterns)


def test_exclusions_subtract_from_a_head_and_from_adapters():
    assert compiled(network().replace_head(2), trainable="!*.bias").trainable_names == ("head.weight",)
    adapted = compiled(network(), lora=LoRA(2), trainable="!*.lora_a")
    assert adapted.trainable_names == ("fc1.weight.lora_b", "fc2.weight.lora_b")


def test_a_frozen_weight_trains_only_when_it_is_matched():
    model = network(fc1_weight=TensorRole(Role.FROZEN, "requires_grad is False"))
    assert model.trainable_names == compiled(model).trainable_names == WEIGHTS[1:]
    assert compiled(model, trainable="!bn.*").trainable_names == ("fc1.bias", *WEIGHTS[4:])
    assert row(model, "fc1.weight").endswith("frozen: requires_grad is False")
    assert compiled(model, trainable="*").trainable_names == WEIGHTS


def test_the_summary_gives_the_facts():
    model = network()
    assert row(model, "fc1.taper").endswith("constant: a progression")
    assert row(model, "bn.var").endswith("statistic")
    assert "logits" in row(model, model.outputs[0].name)
    assert "Batch: any size" in model.summary()


@pytest.mark.parametrize("suffix", ["onnx", "ms"])
def test_exports_carry_the_roles(suffix, tmp_path):
    stated = {"fc1_weight": TensorRole(Role.FROZEN), "fc2_bias": TensorRole(Role.CONSTANT, "a buffer of the module")}
    model = compiled(network(**stated), trainable=["fc2.*", "fc1.taper"])
    for name in ("first", "second"):
        model.export(path := tmp_path / f"{name}.{suffix}")
        model = Model.load(path)
        assert {"fc1.bias", "fc1.taper", "fc2.weight"} <= set(model.trainable_names)
        assert row(model, "fc1.weight").endswith("frozen")
        assert row(model, "fc2.bias").endswith("constant: a buffer of the module")
        assert model.metadata == {}


def with_properties(**properties):
    proto = model_of("(float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, val_1) }", val_1=normal(4, 3))
    helper.set_model_props(proto, {key.replace("_", "."): json.dumps(value) for key, value in properties.items()})
    return proto.SerializeToString()


def test_the_metadata_of_release_0_1_0_opens():
    model = Model.load(with_properties(mstrain={"classes": ["a", "b", "c"]}, mstrain_aliases={"val_1": "fc.weight"}))
    assert model.metadata == {"classes": ["a", "b", "c"]}
    assert compiled(model, trainable="fc.*").trainable_names == ("val_1",)


@pytest.mark.parametrize("roles", [[], {"weight": ["val_1"]}, {"learnt": {"": ["val_1"]}}, {"weight": {"": [[]]}}])
def test_malformed_roles_are_refused(roles):
    with pytest.raises(ModelError, match=r"mstrain\.roles"):
        Model.load(with_properties(mstrain_roles=roles))


def test_weights_that_hold_a_constant_load_whole():
    (x, y), tuned, fresh = examples(), compiled(network(), trainable=["*", "fc1.taper"]), compiled(network())
    fresh.set_weights(tuned.get_weights())
    assert "fc1.taper" not in fresh.get_weights()
    fresh.train_step(x, y)
    tuned.train_step(x, y)
    fresh.set_weights(tuned.get_weights())
    np.testing.assert_allclose(fresh(x), tuned(x), rtol=1e-5)
    assert fresh.train_step(x, y) == pytest.approx(tuned.train_step(x, y), rel=1e-5)
    assert fresh.trainable_names == WEIGHTS


def test_what_an_ms_export_folds_keeps_its_role(tmp_path):
    s = Sketch(x=(4,))
    y = s.add("MatMul", "x", s.add("Abs", s.weight("projection", 4, 5)))
    y = s.add("Mul", s.dense(y, "fc", 5, 3), s.add("Exp", s.store("logit_scale", 0.5)))
    file = s.model(y).to_file()
    Model(dataclasses.replace(file, roles={"projection": TensorRole(Role.CONSTANT, "a buffer")})).export(
        tmp_path / "m.ms"
    )
    weights = Model.load(tmp_path / "m.ms").get_weights()
    assert sorted(value.size for value in weights.values()) == [1, 3, 15]
