"""Published models, by name. These download about 600 MB."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import mstrain
from tests.extended.hugging_face.models import assert_close, first_output

TEXTS = ["The café was not bad at all, really.", "Dull 电影!"]


def tokens(model, name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    assert [model.tokenizer.encode(text).ids for text in TEXTS] == tokenizer(TEXTS)["input_ids"]
    batch = tokenizer(TEXTS, padding=True, return_tensors="np")
    return batch["input_ids"], batch["attention_mask"]


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = mstrain.Model.load(f"hf://{name}")
    ids, mask = tokens(model, name, "left")
    labels = np.where(mask, np.roll(ids, -1, 1), -100)

    def in_torch(dtype):
        module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        logits = first_output(module, ids, mask)
        F.cross_entropy(logits.flatten(0, 1), torch.tensor(labels).flatten()).backward()
        results = {"logits": logits.detach(), **{key: weight.grad for key, weight in module.named_parameters()}}
        return {key: result.float().numpy() for key, result in results.items()}

    exact, rounded = in_torch(torch.float64), in_torch(torch.float32)
    model.compile("sgd", "cross_entropy")
    found = {"logits": model(ids, mask), **model.gradients((ids, mask), labels)}
    assert found.keys() == exact.keys()
    for key, expected in exact.items():
        ours, theirs = (np.linalg.norm(side[key] - expected) / np.linalg.norm(expected) for side in (found, rounded))
        assert ours <= max(1e-4, 3 * theirs), key


@pytest.mark.parametrize("side", ["left", "right"])
def test_minilm(side):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = mstrain.Model.load(f"hf://{name}")
    ids, mask = tokens(model, name, side)
    hidden = first_output(transformers.AutoModel.from_pretrained(name), ids, mask)
    assert_close(model(ids, mask), F.normalize((hidden * torch.tensor(mask)[..., None]).sum(1)))


def test_distilbert_classifier(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = mstrain.Model.load(f"hf://{name}")
    ids, mask = tokens(model, name, "right")
    logits = model(ids, mask)
    assert_close(logits, first_output(transformers.AutoModelForSequenceClassification.from_pretrained(name), ids, mask))
    assert np.array(model.metadata["classes"])[logits.argmax(1)].tolist() == ["POSITIVE", "NEGATIVE"]
    model.export(tmp_path)
    answers = transformers.pipeline("text-classification", str(tmp_path))(TEXTS)
    assert [answer["label"] for answer in answers] == ["POSITIVE", "NEGATIVE"]
