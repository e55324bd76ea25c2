"""Examples of different lengths and carried states, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from mstrain import Model
from mstrain.callbacks import LambdaCallback
from mstrain.data.batches import Arrays
from mstrain.data.buckets import batches_of
from mstrain.data.ragged import Ragged
from tests.extended.modules import Net, assert_close, assert_same_gradients, in_torch, integers, load, normal
from tests.models import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
QUIET = {"verbose": False}
LENGTHS = [9, 3, 14, 6, 11]
IDS = [2 + integers(8, length, seed=length) for length in LENGTHS]


def attended(m, ids, is_real):
    x = m.embed(ids)
    scores = m.query(x) @ x.transpose(1, 2)
    scores = scores + is_real[:, None] if is_real.is_floating_point() else scores.masked_fill(~is_real[:, None], -1e9)
    return m.head(scores.softmax(-1) @ x)


def packed(m, ids, lengths):
    x = pack_padded_sequence(m.embed(ids), lengths, batch_first=True)
    return m.head(pad_packed_sequence(m.rnn(x)[0], batch_first=True)[0])


# The function, and the mask of one example without padding.
MASKS = {
    "ones": (lambda m, ids, mask: attended(m, ids, mask != 0), np.ones_like),
    "true at padding": (lambda m, ids, mask: attended(m, ids, ~mask), lambda ids: np.zeros(ids.shape, bool)),
    "a bias": (attended, lambda ids: np.zeros(ids.shape, np.float32)),
    "lengths": (packed, lambda ids: np.array([ids.shape[1]])),
    "a pad id": (lambda m, ids: attended(m, ids, ids != 1), None),
}


@pytest.mark.parametrize("case", MASKS)
def test_a_mask_makes_results_those_of_single_examples(case):
    forward, mask = MASKS[case]
    parts = (
        {"rnn": nn.GRU(6, 3, batch_first=True, bidirectional=True)} if case == "lengths" else {"query": nn.Linear(6, 6)}
    )
    module = Net(forward, embed=nn.Embedding(10, 6), head=nn.Linear(6, 4), **parts)
    singles = [(ids[None], mask(ids[None])) if mask else (ids[None],) for ids in IDS]
    names = ("a", "b")[: len(singles[0])]
    dynamic = {name: dict(enumerate([f"{name}0", f"{name}1"][: x.ndim])) for name, x in zip(names, singles[0])}
    model = load(module, *singles[0], names=names, dynamic=dynamic)
    expected = [in_torch(module, *inputs)[0] for inputs in singles]
    given = tuple([part[0] for part in parts] for parts in zip(*singles))
    for x in (IDS, {"a": [ids.tolist() for ids in IDS]}, given):
        for found, single in zip(model.predict(x), expected, strict=True):
            assert_close(found, single)
    y = [integers(4, length) for length in LENGTHS]
    model.compile("sgd", "cross_entropy")
    loss = F.cross_entropy(torch.cat(expected), torch.tensor(np.concatenate(y)))
    assert_same_gradients(model.gradients(IDS, y), module, loss)


def test_without_a_mask_results_are_those_of_the_zero_padded_batch():
    module = Net(lambda m, x: m.head(m.conv(x).relu().mean(2)), conv=nn.Conv1d(2, 4, 3), head=nn.Linear(4, 3))
    x, y = [normal(2, length, seed=length) for length in LENGTHS], integers(3, 5)
    model = load(module, x[0][None], dynamic=(0, 2))
    expected = module(pad_sequence([torch.tensor(example.T) for example in x], batch_first=True).transpose(1, 2))
    assert_close(model.predict(x), expected)
    model.compile("sgd", "cross_entropy")
    assert_same_gradients(model.gradients(x, y), module, F.cross_entropy(expected, torch.tensor(y)))


def test_a_dict_of_losses_over_frames_and_examples():
    def forward(m, x):
        features = m.rnn(x)[0]
        return m.tags(features), m.level(features[:, 0])

    module = Net(forward, rnn=nn.LSTM(2, 4, batch_first=True), tags=nn.Linear(4, 3), level=nn.Linear(4, 1))
    x = [normal(length, 2, seed=length) for length in LENGTHS]
    y = {"tags": [integers(3, length) for length in LENGTHS], "level": normal(5, 1)}
    model = load(module, x[0][None], dynamic=(0, 1), outputs=list(y))
    tags, levels = zip(*(in_torch(module, example[None]) for example in x))
    tags, labels = torch.cat(tags, 1)[0], torch.tensor(np.concatenate(y["tags"]))
    loss = F.cross_entropy(tags, labels) + F.mse_loss(torch.cat(levels), torch.tensor(y["level"]))
    model.compile("sgd", {"tags": "cross_entropy", "level": "mse"}, metrics={"tags": ["accuracy"]})
    logs = model.evaluate(x, y, batch_size=2, **QUIET)
    assert [logs["loss"], logs["tags_accuracy"]] == pytest.approx(
        [loss.item(), (tags.argmax(1) == labels).float().mean().item()]
    )
    assert_same_gradients(model.gradients(x, y), module, loss)


def test_cached_features_of_a_frozen_prefix_change_nothing():
    module = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 3))
    x, y = [normal(length, 4, seed=length) for length in LENGTHS], [integers(3, length) for length in LENGTHS]
    results = []
    for cached in (True, False):
        model, hits = load(module, x[0][None], dynamic=(0, 1)), []
        model.compile("adam", "cross_entropy", trainable="4.*")

        def count_hits(run, hits=hits):
            cache = run.model._session.steps.transfer._cache
            hits.append(cache.hits if cache else 0)

        callbacks = [LambdaCallback(on_train_epoch_end=count_hits)]
        model.fit(x, y, epochs=2, batch_size=5, cache_features=cached, callbacks=callbacks, **QUIET)
        assert hits == [0, 5 * cached]
        results.append(model.get_weights())
    assert_same(*results, 1e-5)


@pytest.mark.parametrize("masked", [False, True])
def test_wav2vec2_follows_pytorch_with_ctc(masked):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "vocab_size": 6,
    }
    convolutions = {
        "conv_dim": (8, 8),
        "conv_stride": (5, 2),
        "conv_kernel": (10, 3),
        "num_conv_pos_embedding_groups": 2,
    }
    no_chance = {f"{name}_dropout": 0.0 for name in ("hidden", "attention", "activation", "final")}
    options = {"num_conv_pos_embeddings": 4, "layerdrop": 0.0, "mask_time_prob": 0.0, "ctc_loss_reduction": "mean"}
    config = transformers.Wav2Vec2Config(
        **sizes, **convolutions, **no_chance, **options, feat_extract_norm="layer" if masked else "group"
    )
    module = transformers.Wav2Vec2ForCTC(config).eval()
    lengths = np.random.default_rng(0).integers(120, 400, 10)
    x = [normal(length, seed=length) for length in lengths]
    y = [1 + integers(5, length // 50, seed=length) for length in lengths]
    model = Model.from_torch(module, *(x[0][None], np.ones((1, len(x[0])), int))[: 1 + masked])
    frames = module._get_feat_extract_output_lengths(torch.tensor(lengths))
    assert [len(scores) for scores in model.predict(x)] == frames.tolist()

    model.compile("sgd", "ctc", learning_rate=0.05)
    with pytest.raises(ValueError, match=r"too short for the model.* See example 2"):
        model.fit([x[0], x[1][:12]], y[:2], **QUIET)
    means = []
    note = LambdaCallback(on_train_step_end=lambda run: means.append(run.logs["loss"]))
    model.fit(x, y, batch_size=2, callbacks=[note], **QUIET)
    module, losses = module.double(), []
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    for (clips,), labels, _ in batches_of(Arrays((Ragged.of("x", x),), Ragged.of("y", y)), 2, shuffle=True).epoch():
        padded, own = torch.tensor(np.asarray(clips)).double(), torch.tensor(clips.shapes[:, 0])
        scores = module(padded, (padded != 0).long() if masked else None).logits.log_softmax(-1).transpose(0, 1)
        frames = module._get_feat_extract_output_lengths(own)
        loss = F.ctc_loss(scores, torch.tensor(np.asarray(labels)), frames, torch.tensor(labels.shapes[:, 0]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert means == pytest.approx(np.cumsum(losses) / np.arange(1, 6), rel=1e-4)


CARRY = {"h": "next_h", "c": "next_c"}
CHUNKS = [
    (normal(rows, 4, 3, seed=step), normal(rows, 4, 2, seed=9 + step)) for step, rows in enumerate([3, 3, 3, 3, 2])
]


def stateful(dynamic=True):
    def forward(m, x, h, c):
        features, (h, c) = m.rnn(x, (h, c))
        return m.head(features), h, c

    torch.manual_seed(0)
    module = Net(forward, rnn=nn.LSTM(3, 5, 2, batch_first=True), head=nn.Linear(5, 2))
    axes = {"x": {0: "n"}, "h": {1: "n"}, "c": {1: "n"}} if dynamic else {}
    inputs = normal(1, 4, 3), normal(2, 1, 5), normal(2, 1, 5)
    model = load(module, *inputs, names=("x", *CARRY), outputs=["y", *CARRY.values()], dynamic=axes)
    model.compile("sgd", "mse", learning_rate=0.5, carry=CARRY, metrics=["mae"])
    return module, model


def through_time(module, chunks, rate, resets=()):
    """The mean loss of a pass over `chunks`."""
    optimizer, total = torch.optim.SGD(module.parameters(), rate), 0.0
    for step, (x, y) in enumerate(chunks):
        if not step or step in resets:
            state = [torch.zeros(2, len(x), 5)] * 2
        y_pred, *state = module(torch.tensor(x), *(part[:, : len(x)].detach().contiguous() for part in state))
        loss = F.mse_loss(y_pred, torch.tensor(y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item() * len(x)
    return pytest.approx(total / sum(len(x) for x, _ in chunks), rel=1e-4)


@pytest.mark.parametrize("form", ["stream", "arrays", "exported for one example"])
def test_a_carried_state_follows_pytorch(form):
    module, model = stateful(dynamic=form != "exported for one example")
    data = {"x": CHUNKS}
    if form == "arrays":
        data = dict(zip("xy", map(np.concatenate, zip(*CHUNKS))), batch_size=3)
    history = model.fit(**data, epochs=2, validation_data=CHUNKS[:2], **QUIET)
    for epoch in range(2):
        assert history["loss"][epoch] == through_time(module, CHUNKS, 0.5)
        assert history["val_loss"][epoch] == through_time(module, CHUNKS[:2], 0.0)


def test_a_state_starts_afresh_when_it_is_given_or_reset():
    module, model = stateful()
    zeros = np.zeros((2, 3, 5), np.float32)
    chunks = [*CHUNKS[:1], ((CHUNKS[1][0], zeros, zeros), CHUNKS[1][1]), *CHUNKS[2:4]]

    def at_step_begin(run):
        run.model.evaluate(CHUNKS[:1], **QUIET)
        if run.step == 3:
            run.model.reset_state()

    history = model.fit(chunks, callbacks=[LambdaCallback(on_train_step_begin=at_step_begin)], **QUIET)
    assert history["loss"][0] == through_time(module, CHUNKS[:4], 0.5, resets=(1, 3))
    losses = [model.train_step(*CHUNKS[0])]
    model.gradients(*CHUNKS[2])
    losses.append(copy.deepcopy(model).train_step(*CHUNKS[1]))
    assert np.mean(losses) == through_time(module, CHUNKS[:2], 0.5)


def test_a_carried_state_resumes_bit_for_bit(tmp_path):
    def train(folder, stop_at=None):
        model = stateful()[1]
        callback = LambdaCallback(
            on_train_epoch_begin=lambda run: run.model.reset_state(),
            on_train_step_end=lambda run: (run.epoch, run.step) == stop_at and run.request_stop(),
        )
        model.fit(CHUNKS[:4], epochs=2, checkpoint=folder, callbacks=[callback], **QUIET)
        return model.get_weights()

    train(tmp_path, (1, 1))
    assert_same(train(tmp_path), train(None))


def test_what_would_break_a_carried_state_is_refused():
    model, (x, y) = stateful()[1], CHUNKS[0]
    for options in ({"shuffle": True}, {"validation_split": 0.3}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}: .*carr"):
            model.fit(x, y, **options)
    with pytest.raises(ValueError, match="carried state"):
        model.fit([x[0], x[1][:2]], [y[0], y[1][:2]])
    with pytest.raises(ValueError, match=r"no output 'next'.* Did you mean"):
        model.compile("sgd", "mse", carry={"h": "next"})
    with pytest.raises(ValueError, match="an output of the shape of 'h'"):
        model.compile("sgd", "mse", carry={"h": "y"})
