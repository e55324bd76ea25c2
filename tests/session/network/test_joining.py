import numpy as np
import pytest

from mstrain import Model, ModelError
from tests.helpers import LITE
from tests.models import Sketch, assert_same, cnn, compiled, examples, linear, mlp

X, Y = examples(10, (2, 6, 6))


def test_lites_transfer_pair_matches(tmp_path):
    golden = np.load(LITE / "transfer_pair.npz")
    model = Model.transfer(Model.load(LITE / "transfer_backbone.ms"), Model.load(LITE / "transfer_head.ms"))
    close = {"rtol": 1e-4, "atol": 1e-5}
    np.testing.assert_allclose(model.predict(golden["x"][0]), golden["eval_before"], **close)
    history = model.fit(list(zip(golden["x"], golden["y"])), verbose=False)
    np.testing.assert_allclose(history["loss"][0], golden["loss"].mean(), **close)
    np.testing.assert_allclose(model.predict(golden["x"][0]), golden["eval_after"], **close)
    state = model.get_weights() | model.get_optimizer_state()
    for key in (key for key in golden if key.startswith("w5/")):
        np.testing.assert_allclose(state[key[3:]].ravel(), golden[key].ravel(), **close)
    model.export(tmp_path / "merged.ms")
    np.testing.assert_allclose(
        Model.load(tmp_path / "merged.ms").predict(golden["x"][0]), golden["eval_after"], **close
    )
    model.export(tmp_path / "head.ms", training=True)
    head = Model.load(tmp_path / "head.ms")
    backbone_output = Model.load(LITE / "transfer_backbone.ms").predict(golden["x"][0])
    for _ in range(2):
        assert head.train_step(backbone_output, golden["y"][0]) == pytest.approx(
            model.train_step(golden["x"][0], golden["y"][0]), rel=1e-5
        )


def test_a_new_head_keeps_the_output_activation_and_leaves_the_source_alone():
    source = linear(ending="softmax")
    before, (x, y) = source.get_weights(), examples(classes=5)
    model = compiled(source.replace_head(5))
    model.train_step(x, y)
    assert model.trainable_names == ("head.weight", "head.bias")
    np.testing.assert_allclose(model.predict(x).sum(1), 1, rtol=1e-5)
    assert_same(source, before)
    assert_same(source.replace_head(5), source.replace_head(5))


def test_a_model_that_does_not_end_in_a_dense_layer_points_to_transfer():
    s = Sketch(x=(2, 6, 6))
    source = s.model(s.act(s.conv("x", "conv", 2, 4), "relu"))
    with pytest.raises(ModelError, match=r"ends in node 'Activation' \(Activation\). Use Model.transfer"):
        source.replace_head(2)
    model = Model.transfer(source, 2)
    np.testing.assert_allclose(
        model.predict(X), source.predict(X).mean((2, 3)) @ model.get_weights()["head.weight"].T, atol=1e-6
    )


@pytest.mark.parametrize("rectified", [False, True])
def test_a_final_pointwise_convolution_counts_as_dense(rectified):
    s = Sketch(x=(2, 6, 6))
    y = s.conv(s.conv("x", "body", 2, 4), "classifier", 4, 9, size=1)
    y = s.act(y, "relu") if rectified else y
    model = s.model(s.add("Flatten", s.add("Reduce", y, kind="mean", axes=(2, 3), keepdims=True))).replace_head(2)
    assert {name: value.shape for name, value in model.get_weights().items()} == {
        "body.weight": (4, 2, 3, 3),
        "head.weight": (2, 4),
        "head.bias": (2,),
    }


def test_tokens_are_averaged_under_the_attention_mask():
    s = Sketch(ids=(3,), attention_mask=(3,))
    model = Model.transfer(s.model(s.add("Gather", s.weight("table", 5, 4), "ids")), 2)
    weights = model.get_weights()
    expected = weights["table"][[1, 2]].mean(0) @ weights["head.weight"].T
    np.testing.assert_allclose(model.predict(([[1, 2, 4]], [[1, 1, 0]]))[0], expected, atol=1e-6)


def test_layouts_are_joined_even_when_all_sizes_are_equal():
    s = Sketch(x=(2, 6, 6))
    backbone = s.model(s.conv("x", "conv", 2, 6))
    s = Sketch(image=(6, 6, 6))
    head = s.model(s.add("Conv", "image", s.weight("conv.weight", 1, 1, 6, 3)))
    model = Model.transfer(backbone, head)
    np.testing.assert_allclose(model.predict(X), head.predict(backbone.predict(X).transpose(0, 2, 3, 1)), atol=1e-5)
    assert (list(model.get_weights()), model.trainable_names) == (
        ["backbone.conv.weight", "conv.weight"],
        ("conv.weight",),
    )


def test_two_tensors_of_one_shape_are_never_guessed_between():
    s = Sketch(x=(4,))
    backbone, x = s.model(s.dense("x", "a", 4, 4), s.dense("x", "b", 4, 4)), examples()[0]
    with pytest.raises(ValueError, match="Name one backbone tensor for each input"):
        Model.transfer(backbone, mlp())
    model = Model.transfer(backbone, mlp(), features=backbone.outputs[1].name)
    np.testing.assert_allclose(model.predict(x), mlp().predict(backbone.predict(x)[1]), atol=1e-6)


def test_a_head_on_named_features_keeps_the_output_activation_and_one_output_gets_a_sigmoid():
    s = Sketch(x=(4,))
    hidden = s.dense("x", "fc1", 4, 8)
    source = s.model(s.add("Softmax", s.dense(hidden, "fc2", 8, 3)))
    assert Model.transfer(source, 5, features=hidden).output_activation == "softmax"
    assert source.replace_head(1).output_activation == "sigmoid"


def test_unfreezing_the_backbone_keeps_the_head_training():
    model = cnn().replace_head(2)
    assert compiled(model, trainable="conv1.*").trainable_names == ("conv1.weight", "head.weight", "head.bias")
    assert compiled(model, trainable="*.bias").trainable_names == ("bn1.bias", "head.bias")


def test_heads_on_heads_each_keep_their_weights():
    model, x = linear(4), examples()[0]
    for level in range(3):
        below, model = model.predict(x), Model.transfer(model, 4)
        model.set_weights({"head.weight": np.eye(4) * (level + 2)})
        np.testing.assert_allclose(model.predict(x), below * (level + 2), rtol=1e-5)
    assert len(model.get_weights()) == 8


def test_an_empty_list_of_features_is_refused():
    with pytest.raises(ValueError, match="features: expected at least one name"):
        Model.transfer(linear(), 2, features=[])
