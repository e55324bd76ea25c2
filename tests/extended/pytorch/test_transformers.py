"""Transformers models as they come."""

import pytest
import torch

from mstrain import Model
from tests.extended.published_architectures import build, example
from tests.extended.pytorch.judge import assert_predicts_alike, assert_trains_alike, dropout_rates

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_decoder_in_half_precision_from_ids_and_mask():
    module = build("gpt2").to(torch.bfloat16)
    model = Model.from_torch(module, *example("gpt2", 1).values())
    assert [spec.name for spec in (*model.inputs, *model.outputs)] == ["input_ids", "attention_mask", "logits"]
    assert dropout_rates(model) == [0.1] * 7  # The embeddings', and three in each layer, one of them in attention.
    assert_predicts_alike(model, module.float(), {name: x[:, :1] for name, x in example("gpt2", 1).items()})
    assert_trains_alike(model, module, {name: x[:, :9] for name, x in example("gpt2", 3).items()})
