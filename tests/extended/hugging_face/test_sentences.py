"""sentence-transformers' modules, judged by that library."""

import numpy as np
import pytest
import torch
import transformers

import mstrain
from tests.extended.hugging_face.models import IDS, MASK, assert_close, random_module
from tests.formats.hugging_face.files import WORDS

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def embedded(module):
    return module.eval()({"input_ids": torch.tensor(IDS), "attention_mask": torch.tensor(MASK)})["sentence_embedding"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [("bert", {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}), ("qwen3", {"head_dim": 8})],
)
def test_pooling_dense_and_normalize(family, settings, tmp_path):
    random_module(family, "", num_hidden_layers=1, **settings).save_pretrained(tmp_path / "plain")
    transformers.BertTokenizer(vocab=dict(zip(WORDS, range(99)))).save_pretrained(tmp_path / "plain")
    layers = [modules.Pooling(32, MODES), modules.Dense(32 * len(MODES), 6), modules.Dense(6, 5, False, None)]
    module = library.SentenceTransformer(
        modules=[modules.Transformer(str(tmp_path / "plain")), *layers, modules.Normalize()]
    )
    module.save(str(tmp_path / "base"), create_model_card=False)

    model, expected = mstrain.Model.load(tmp_path / "base"), embedded(module)
    assert_close(model(IDS, MASK), expected)
    targets = np.random.default_rng(0).normal(size=expected.shape).astype(np.float32)
    torch.nn.functional.mse_loss(expected, torch.tensor(targets)).backward()
    model.compile("sgd", "mse", learning_rate=1.0)
    gradients = model.gradients((IDS, MASK), targets)
    assert_close(gradients["2_Dense.linear.weight"], module[2].linear.weight.grad)
    name, table = next(module[0].auto_model.named_parameters())
    assert_close(gradients[name], table.grad)

    model.apply_gradients(gradients)
    model.export(tmp_path / "tuned")
    assert_close(model(IDS, MASK), embedded(library.SentenceTransformer(str(tmp_path / "tuned"))))
