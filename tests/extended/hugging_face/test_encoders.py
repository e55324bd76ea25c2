import pytest
import torch

from tests.extended.hugging_face.models import assert_same_gradients, first_output, loaded, random_module

STILL = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
STILL_DISTILBERT = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("bert", "ForSequenceClassification", {"num_labels": 3, **STILL}),
        ("bert", "ForMaskedLM", {"hidden_act": "relu", **STILL}),
        ("bert", "", STILL),
        ("roberta", "ForSequenceClassification", STILL),
        ("roberta", "ForMaskedLM", {"hidden_act": "gelu_new", "tie_word_embeddings": False, **STILL}),
        ("xlm-roberta", "ForTokenClassification", {"num_labels": 5, "type_vocab_size": 1, **STILL}),
        ("distilbert", "ForSequenceClassification", STILL_DISTILBERT),
        ("distilbert", "ForMaskedLM", STILL_DISTILBERT),
        ("llama", "ForSequenceClassification", {}),
        ("qwen3", "ForTokenClassification", {"head_dim": 8, "classifier_dropout": 0}),
    ],
)
def test_outputs_and_gradients(family, head, settings, tmp_path):
    module = random_module(family, head, num_hidden_layers=1, **settings)
    assert_same_gradients(loaded(module, tmp_path), module)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "llama"])
def test_dropout_has_the_rates_and_the_order_of_transformers(family, head, tmp_path, monkeypatch):
    names = [*STILL, *STILL_DISTILBERT, "classifier_dropout"]
    module = random_module(family, head, **{name: (index + 1) / 10 for index, name in enumerate(names)})
    nodes = loaded(module, tmp_path).to_file().graph.nodes
    rates = []
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *others, **options: rates.append(p) or x)
    module.set_attn_implementation("eager")
    first_output(module.train())
    assert [node.attrs["rate"] for node in nodes if node.op == "Dropout"] == rates
