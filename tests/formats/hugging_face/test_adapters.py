import numpy as np
import pytest
import safetensors.numpy

from mstrain import LoRA, Model, ModelError
from tests.formats.hugging_face.files import IDS, MASK, bert_folder, change_json, llama_folder
from tests.models import cnn, examples

TABLE, QUERY = "model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.weight"


def adapted(model, **options):
    model.compile("sgd", "cross_entropy", lora=LoRA(rank=2, alpha=3, **options))
    rng, weights = np.random.default_rng(0), model.get_weights()
    model.set_weights({name: rng.normal(size=weights[name].shape) / 3 for name in model.trainable_names})
    return model


@pytest.mark.parametrize("tied", [True, False])
def test_default_adapters_leave_out_the_output_layer_of_a_language_model(tied, tmp_path):
    model = Model.load(llama_folder(tmp_path, tie_word_embeddings=tied))
    assert {name.split(".")[-3] for name in adapted(model).trainable_names} == {
        f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")
    }
    assert len(adapted(model, targets=["*", "lm_head*"]).trainable_names) == 16


def test_default_adapters_take_in_a_classifier(tmp_path):
    assert "classifier.weight.lora_a" in adapted(Model.load(bert_folder(tmp_path))).trainable_names


def test_an_adapter_on_a_tied_output_layer_leaves_the_lookup_alone(tmp_path):
    model = adapted(Model.load(llama_folder(tmp_path)), targets=["lm_head*"])
    weights, logits = model.get_weights(), model(IDS, MASK)
    own = weights[TABLE] + 1.5 * weights[f"{TABLE}.lora_b"] @ weights[f"{TABLE}.lora_a"]
    hidden = Model.load(tmp_path, outputs="last_hidden_state")(IDS, MASK)
    np.testing.assert_allclose(logits, hidden @ own.T, atol=1e-5)

    model.export(tmp_path / "merged.onnx")
    np.testing.assert_allclose(Model.load(tmp_path / "merged.onnx")(IDS, MASK), logits, atol=1e-5)
    model.compile("sgd", "cross_entropy", lora=LoRA(rank=3, targets=["lm_head*"]))
    assert model.trainable_names == ("lm_head.weight.lora_a", "lm_head.weight.lora_b")
    np.testing.assert_array_equal(model.get_weights()[TABLE], weights[TABLE])
    np.testing.assert_allclose(model.get_weights()["lm_head.weight"], own, atol=1e-6)


def test_a_loaded_adapter_replaces_the_one_before_and_trains_on(tmp_path):
    base = llama_folder(tmp_path / "base")
    first, second = adapted(Model.load(base)), adapted(Model.load(base), targets=["*q_proj*"])
    first.export_adapter(tmp_path / "first")
    report = second.export_adapter(tmp_path / "second")
    assert report.size == sum(path.stat().st_size for path in (tmp_path / "second").iterdir())

    model = Model.load(base)
    model.load_adapter(tmp_path / "first")
    model.compile("sgd", "cross_entropy", lora=LoRA(rank=2, alpha=3))
    for name, weight in first.get_weights().items():
        np.testing.assert_array_equal(model.get_weights()[name], weight)
    model.load_adapter(tmp_path / "second")
    assert model.trainable_names == second.trainable_names
    assert model.train_step((IDS, MASK), IDS) == second.train_step((IDS, MASK), IDS)


def test_adapters_of_convolutions(tmp_path):
    model, other, x = adapted(cnn()), cnn(), examples(3, (2, 6, 6))[0]
    model.export_adapter(tmp_path)
    other.load_adapter(tmp_path)
    np.testing.assert_array_equal(other(x), model(x))


def test_what_an_adapter_cannot_hold_is_refused(tmp_path):
    model = Model.load(llama_folder(tmp_path))
    with pytest.raises(ValueError, match="has no adapters"):
        model.export_adapter(tmp_path / "adapter")
    model.compile("sgd", "cross_entropy", lora=LoRA(), trainable=[TABLE])
    with pytest.raises(ModelError, match="'lm_head' trains, and is adapted or tied"):
        model.export_adapter(tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
FAULTS = [
    ({"use_dora": True}, {}, "use_dora=True is not supported"),
    ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
    ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
    ({"rank_pattern": {"q_proj": 4}}, {}, "rank_pattern"),
    ({"r": 3}, {}, r"expected shapes \(\(3, 8\), \(8, 3\)\)"),
    ({}, {KEY.format("B"): np.full((8, 2), np.nan, np.float32)}, "not finite"),
    ({}, {KEY.replace(".0.", ".1.").format(side): np.zeros((2, 2)) for side in "AB"}, "no layer 'model.layers.1"),
    ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": np.zeros((2, 12))}, "no adapter of a dense layer"),
    ({}, {"base_model.model.lm_head.weight": np.zeros((12, 8), np.float32)}, "tied in this model"),
    ({}, {"base_model.model.score.weight": np.zeros((2, 8), np.float32)}, "no 'score.weight'"),
]


@pytest.mark.parametrize(("settings", "tensors", "message"), FAULTS)
def test_an_adapter_that_does_not_fit_changes_nothing(settings, tensors, message, tmp_path):
    model = Model.load(llama_folder(tmp_path / "base"))
    adapted(Model.load(tmp_path / "base"), targets=[QUERY]).export_adapter(tmp_path)
    change_json(tmp_path / "adapter_config.json", **settings)
    path = tmp_path / "adapter_model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | tensors, path)
    names = list(model.get_weights())
    with pytest.raises(ModelError, match=message):
        model.load_adapter(tmp_path)
    assert list(model.get_weights()) == names


def test_adapters_go_between_a_folder_and_its_onnx_export(tmp_path):
    model = Model.load(llama_folder(tmp_path))
    model.export(tmp_path / "model.onnx")
    exported = Model.load(tmp_path / "model.onnx")
    assert set(adapted(exported).trainable_names) == set(adapted(Model.load(tmp_path)).trainable_names)
    adapted(model, targets=["*", "lm_head*"]).export_adapter(tmp_path / "adapter")
    exported.load_adapter(tmp_path / "adapter")
    np.testing.assert_allclose(exported(IDS, MASK), model(IDS, MASK), atol=1e-5)


@pytest.mark.parametrize(("rows", "tokens", "adapts"), [(5, (4,), False), (5, (), True), (2, (4,), True)])
def test_a_classifier_with_as_many_classes_as_a_table_has_rows(rows, tokens, adapts):
    """It is a language model only if it scores each token, and the table is not one of token types."""

    def apply(params, ids):
        return params["table"][ids] @ params["inner"] @ params["last"]

    params = {"table": np.ones((rows, 3)), "inner": np.ones((3, 3)), "last": np.ones((3, rows))}
    model = Model.from_jax(apply, params, np.zeros((2, *tokens), np.int32))
    assert ("last.lora_a" in adapted(model).trainable_names) == adapts
