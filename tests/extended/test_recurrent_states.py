"""`fit`, `evaluate` and `predict` cut a recurrent state along the axis that holds its examples."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.extended.modules import Net, in_torch, load

RNG = np.random.default_rng(0)


def gru(m, x, state):
    return m.head(m.rnn(x, state)[0][:, -1])


def lstm(m, x, h, c):
    return m.head(m.rnn(x, (h, c))[0][:, -1])


NAMED = {"x": {0: "n"}, "h": {1: "n"}, "c": {1: "n"}}
CASES = {
    "named axes": (gru, nn.GRU, "xh", NAMED),
    "two states": (lstm, nn.LSTM, "xhc", NAMED),
    "a name for each axis": (gru, nn.GRU, "xh", {"x": {0: "n"}, "h": {1: "m"}}),
    "exported for one example": (lstm, nn.LSTM, "xhc", {}),
    "the state first": (lambda m, h, x: gru(m, x, h), nn.GRU, "hx", NAMED),
}


def model_and_data(case, count, width=5):
    forward, layer, names, dynamic = CASES[case]
    torch.manual_seed(0)
    module = Net(forward, rnn=layer(3, width, 2, batch_first=True), head=nn.Linear(width, 1))

    def inputs(count):
        return tuple(RNG.normal(size=(count, 4, 3) if name == "x" else (2, count, width)).astype("f") for name in names)

    dynamic = {name: axes for name, axes in dynamic.items() if name in names}
    model = load(module, *inputs(1), names=tuple(names), dynamic=dynamic)
    return module, model, inputs(count), RNG.normal(size=(count, 1)).astype("f")


def judged(module, x, y):
    return pytest.approx(nn.functional.mse_loss(in_torch(module, *x), torch.tensor(y)).item(), rel=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_each_example_keeps_its_state(case):
    module, model, x, y = model_and_data(case, 6)
    model.compile("sgd", "mse", learning_rate=0.0)
    # As many examples in a batch as the state has layers.
    assert model.fit(x, y, batch_size=2, verbose=False)["loss"][0] == judged(module, x, y)
    size = None if case == "the state first" else 2
    np.testing.assert_allclose(model.predict(x, batch_size=size), in_torch(module, *x).detach(), atol=1e-5)


def test_a_frozen_recurrent_layer_keeps_its_states_too():
    module, model, x, y = model_and_data("named axes", 4, width=128)
    model.compile("sgd", "mse", learning_rate=0.0, trainable="head.*")
    assert model.fit(x, y, batch_size=2, epochs=2, verbose=False)["loss"][1] == judged(module, x, y)
    with pytest.raises(ValueError, match="expected the examples on axis 1"):
        model.fit((x[0], x[1][:, :3]), y)
