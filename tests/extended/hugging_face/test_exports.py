"""Transformers and PEFT load what we export, and we load what they save."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import mstrain
from mstrain.formats.hugging_face.tensor_files import read_tensors
from mstrain.formats.language.decoder import decoder_file
from tests.extended.hugging_face.models import IDS, MASK, assert_close, first_output, loaded, random_module
from tests.extended.hugging_face.test_decoders import FAMILIES, ROPES

NEXT_IDS = np.where(MASK, np.roll(IDS, -1, 1), -100)


def tuned(model, labels=NEXT_IDS, **options):
    before = model(IDS, MASK)
    model.compile("adam", "cross_entropy", learning_rate=0.05, **options)
    for _ in range(2):
        model.train_step((IDS, MASK), labels)
    after = model(IDS, MASK)
    assert np.abs(after - before).max() > 0.01
    return after


def from_folder(folder, head="ForCausalLM"):
    module, report = getattr(transformers, f"AutoModel{head}").from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return module


@pytest.mark.parametrize("targets", [("*",), ("*q_proj*", "lm_head*")], ids=["default", "tied output layer"])
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_adapters_and_folder_of_a_16_bit_decoder(targets, tmp_path):
    module = random_module("llama", num_hidden_layers=1, tie_word_embeddings=True).bfloat16()
    model = loaded(module, tmp_path / "base", max_shard_size="4KB")
    logits = tuned(model, lora=mstrain.LoRA(rank=2, alpha=3, targets=targets))

    model.export_adapter(tmp_path / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(logits, first_output(adapted))
    adapted.save_pretrained(tmp_path / "theirs")
    again = mstrain.Model.load(tmp_path / "base")
    again.load_adapter(tmp_path / "theirs")
    assert_close(again(IDS, MASK), logits, 1e-6)

    model.export(tmp_path / "tuned")
    assert_close(logits, first_output(from_folder(tmp_path / "tuned")))
    written = read_tensors(tmp_path / "tuned/model.safetensors")
    assert written["model.embed_tokens.weight"].dtype.name == "bfloat16"
    assert written["model.layers.0.self_attn.q_proj.weight"].dtype == np.float32


def test_a_classifier_with_a_new_head(tmp_path):
    module = random_module("bert", "ForSequenceClassification", num_hidden_layers=1)
    model = loaded(module, tmp_path / "base").replace_head(3)
    model.metadata["classes"] = ["a", "b", "c"]
    logits = tuned(model, np.arange(3), lora=mstrain.LoRA(rank=2))
    model.export(tmp_path / "tuned")
    module = from_folder(tmp_path / "tuned", "ForSequenceClassification")
    assert_close(logits, first_output(module))
    assert module.config.id2label == {0: "a", 1: "b", 2: "c"}

    model.export_adapter(tmp_path / "adapter")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    assert_close(logits, first_output(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")))
    again = mstrain.Model.load(tmp_path / "base").replace_head(3)
    again.load_adapter(tmp_path / "adapter")
    assert_close(again(IDS, MASK), logits, 1e-6)


def test_an_adapter_that_peft_made_for_a_classifier(tmp_path):
    module = random_module("distilbert", "ForSequenceClassification", num_hidden_layers=1)
    model = loaded(module, tmp_path / "base")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_lin", "lin2"], use_rslora=True)
    adapted = peft.get_peft_model(module, config).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model.load_adapter(tmp_path / "adapter")
    assert_close(model(IDS, MASK), first_output(adapted))
    model.export_adapter(tmp_path / "ours")
    names = (read_tensors(tmp_path / folder / "adapter_model.safetensors").keys() for folder in ("adapter", "ours"))
    assert next(names) == next(names)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_a_masked_language_model_whose_output_layer_is_untied(family, tmp_path):
    module = random_module(family, "ForMaskedLM", num_hidden_layers=1)
    model = loaded(module, tmp_path / "base")
    model.compile("sgd", "cross_entropy", lora=mstrain.LoRA(rank=2, targets=["*word_embeddings*"]))
    (up,) = (name for name in model.trainable_names if name.endswith("lora_b"))
    model.set_weights({up: np.random.default_rng(0).normal(size=(40, 2)) / 10})
    model.export(tmp_path / "tuned")
    assert_close(model(IDS, MASK), first_output(from_folder(tmp_path / "tuned", "ForMaskedLM")))


@pytest.mark.parametrize(
    ("family", "settings"),
    [*FAMILIES.items(), *(("llama", {"rope_parameters": rope | {"rope_theta": 50.0}}) for rope in ROPES)],
)
def test_a_decoder_that_came_without_a_folder(family, settings, tmp_path):
    module = random_module(family, **settings)
    file = loaded(module, tmp_path / "base").to_file()
    mstrain.Model(decoder_file(file.architecture, file.graph.tensors)).export(tmp_path / "again")
    assert json.loads((tmp_path / "again/config.json").read_text())["model_type"] == family
    assert_close(first_output(from_folder(tmp_path / "again")).detach().numpy(), first_output(module), 1e-5)
