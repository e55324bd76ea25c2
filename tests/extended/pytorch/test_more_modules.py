"""`Model.from_torch` on layers and sizes that take longer to trace. It takes about a minute."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mstrain import Model, ModelError
from tests.extended.modules import Net, normal
from tests.extended.pytorch.judge import (
    assert_predicts_alike,
    assert_taken_over,
    assert_trains_alike,
    dropout_rates,
    learned,
    shapes,
)

X = normal(4, 6)


def test_a_train_method_that_keeps_batch_norm_frozen_is_followed():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    model = Model.from_torch(FrozenNorm(nn.Linear(6, 3), nn.BatchNorm1d(3)).eval(), X)
    model.compile("sgd", "mse")
    assert not model.statistic_names and "1.weight" in model.trainable_names


def test_transformer_layer_keeps_its_attention_dropout():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.2, batch_first=True)
    layer.self_attn.dropout = 0.35
    module = Net(lambda m, x, padded: m.layer(x, src_key_padding_mask=padded), layer=layer).eval()
    model = assert_taken_over(module, normal(3, 5, 8), np.arange(5) > np.array([[4], [2], [3]]))
    assert sorted(dropout_rates(model)) == [0.2, 0.2, 0.2, 0.35]
    assert_predicts_alike(model, module, (normal(1, 7, 8), np.zeros((1, 7), bool)))


def test_a_query_that_attends_to_nothing_gives_zeros():
    def forward(m, x, mask):
        queries, keys = m.query(x).unflatten(-1, (4, 2)).transpose(1, 2), x.unflatten(-1, (2, 2)).transpose(1, 2)
        return F.scaled_dot_product_attention(queries, keys, keys, mask[:, None], enable_gqa=True)

    mask = np.tril(np.ones((2, 3, 3), bool), -1)
    assert_taken_over(Net(forward, query=nn.Linear(4, 8)), normal(2, 3, 4), mask)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_take_any_length(kind):
    options = {"LSTM": {"bidirectional": True}, "GRU": {}, "RNN": {"nonlinearity": "relu", "bias": False}}[kind]
    module = Net(lambda m, x: m.rnn(x), rnn=getattr(nn, kind)(3, 4, 2, batch_first=True, dropout=0.25, **options))
    model = Model.from_torch(module, normal(1, 5, 3))
    assert dropout_rates(model) == [0.25]
    assert_predicts_alike(model, module, (normal(3, 7, 3),))
    module.function = lambda m, x: m.rnn(x)[0]
    assert_trains_alike(Model.from_torch(module, normal(1, 5, 3)), module, (normal(3, 7, 3),))


def test_a_parameter_that_no_gradient_reaches_does_not_train():
    def forward(m, x):
        with torch.no_grad():
            features = m.backbone(x)
        return m.head(features)

    assert_taken_over(Net(forward, backbone=nn.Linear(6, 4), head=nn.Linear(4, 2)), X)


def test_what_training_alone_does_is_left_out_with_a_warning():
    noisy = Net(lambda m, x: x + torch.poisson(torch.ones_like(x)) if m.training else x)
    skipped = Net(lambda m, x: x if m.training and torch.rand([]) < 0.1 else m.drop(2 * x), drop=nn.Dropout(0.3))
    never_skipped = Net(lambda m, x: x if m.training and torch.rand([]) < 0 else F.dropout(x, 0.2, m.training))
    module = nn.Sequential(nn.Linear(6, 3), noisy, skipped, never_skipped)
    with pytest.warns(UserWarning, match=r"layer '1' \(Net\), layer '2' \(Net\) "):
        model = Model.from_torch(module, X)
    assert dropout_rates(model) == [0.3, 0.2]
    assert_predicts_alike(model, module, (X,))
    noisy.training = skipped.training = False
    assert dropout_rates(Model.from_torch(module, X)) == [0.3, 0.2]


def test_code_that_needs_the_batch_as_a_number_takes_any_batch():
    assert_taken_over(Net(lambda m, x: m.layer(x.view(len(x), -1)), layer=nn.Linear(6, 2)), normal(4, 2, 3))


def test_a_parameter_in_a_plain_list_is_still_the_parameter():
    module = Net(lambda m, x: x @ m.listed[0] + m.weight[0], weight=learned(6, 2))
    module.listed = [module.weight]
    assert_taken_over(module, X)
    module.function = lambda m, x, weight=module.weight: x @ weight
    with pytest.raises(ModelError, match=r"(?s)closure.*'weight'"):
        Model.from_torch(module, X)


def test_sizes_are_free_where_the_module_takes_others():
    def forward(m, image, patch):
        return m.conv(image).mean((2, 3)) + m.dense(F.max_pool2d(patch, 2).flatten(1))

    module = Net(forward, conv=nn.Conv2d(1, 2, 3, stride=2), dense=nn.Linear(16, 2))
    model = Model.from_torch(module, normal(1, 1, 8, 8), normal(1, 1, 8, 8))
    assert list(shapes(model.inputs).values()) == [("batch", 1, "inputs_0_2", "inputs_0_3"), ("batch", 1, 8, 8)]
    assert_predicts_alike(model, module, (normal(3, 1, 5, 13), normal(3, 1, 8, 8)))


@pytest.mark.parametrize(
    ("step", "is_free"),
    [
        (lambda x: x[:, ::2] if x.shape[1] > 100 else x, False),
        (lambda x: x.flip(1) if x.shape[1] % 2 else x, False),
        (lambda x: x.cumsum(1) if x.shape[1] > 1 else x, True),
        (lambda x: F.adaptive_avg_pool1d(x.transpose(1, 2), 4).transpose(1, 2), True),
        (lambda x: F.adaptive_max_pool1d(x.transpose(1, 2), 4).transpose(1, 2), False),
    ],
    ids=["long", "odd", "same on both sides", "adaptive average", "adaptive maximum"],
)
def test_a_branch_on_a_size_is_never_frozen(step, is_free):
    module = Net(lambda m, x: step(m.layer(x)), layer=nn.Linear(3, 2))
    model = Model.from_torch(module, normal(1, 8, 3))
    assert (model.inputs[0].shape[1] != 8) == is_free
    for length in (8,) if model.inputs[0].shape[1] == 8 else (1, 7, 101):
        assert_predicts_alike(model, module, (normal(2, length, 3),))
