"""Text through `fit`, `evaluate` and `predict`."""

import dataclasses
import re

import numpy as np
import onnx.parser
import pytest
import safetensors.numpy
from scipy.special import log_softmax

from mstrain import LoRA, Model
from mstrain.callbacks import LambdaCallback
from mstrain.data import Dataset, TextFile
from mstrain.data.packing import Packed
from tests.data.text.models import chat_folder, random_chats, write_lines
from tests.formats.hugging_face.files import IDS, MASK, bert_folder, change_json, llama_folder


def compiled(folder, optimizer="sgd", **options):
    model = Model.load(folder)
    model.compile(optimizer, "cross_entropy", **options)
    return model


def mean_loss(logits, labels):
    return -np.take_along_axis(log_softmax(logits, -1), labels.clip(0)[..., None], -1)[labels >= 0].mean()


@pytest.mark.parametrize("options", [{}, {"memory_budget": "100MB"}, {"accumulate": 2}])
def test_a_packed_batch_trains_as_the_unpacked_one(tmp_path, options):
    folder, data = chat_folder(tmp_path / "m"), TextFile(write_lines(tmp_path / "c.jsonl", random_chats(6)))
    packed, plain = compiled(folder, learning_rate=1.0, **options), compiled(folder, learning_rate=1.0)
    x, y = plain.tokenize(data).take(np.arange(6))
    expected = mean_loss(np.concatenate(plain.predict(x)), np.concatenate(y))
    assert packed.evaluate(data, batch_size=4, verbose=False)["loss"] == pytest.approx(expected, 1e-5)
    assert packed.evaluate(x, y, batch_size=4, verbose=False)["loss"] == pytest.approx(expected, 1e-5)
    packed.fit(data, batch_size=6 // options.get("accumulate", 1), verbose=False)
    plain.train_step(x, y)
    for name, values in plain.get_weights().items():
        np.testing.assert_allclose(packed.get_weights()[name], values, atol=2e-6)


class _Numbered(Dataset):
    def __init__(self, lengths):
        self._lengths = lengths

    def __len__(self):
        return len(self._lengths)

    @property
    def lengths(self):
        return self._lengths

    def take(self, indices, rng=None):
        rows = [np.full(self._lengths[index], index) for index in indices]
        return {"input_ids": rows}, rows


@pytest.mark.parametrize(("count", "size"), [(100, 4), (103, 7), (300, 32), (3, 8), (50, 1), (1, 1)])
@pytest.mark.parametrize("shuffle", [True, False])
def test_each_example_is_in_one_batch(count, size, shuffle):
    lengths = np.random.default_rng(count).integers(30, 300, count)
    batches = Packed(_Numbered(lengths), size, shuffle=shuffle, augment=True)
    for epoch in range(3):
        found = [np.unique(batch.y[batch.y >= 0]) for batch in batches.epoch(epoch)]
        assert list(map(len, found)) == [min(size, count - start) for start in range(0, count, size)]
        assert (np.sort(np.concatenate(found)) if shuffle else np.concatenate(found)).tolist() == list(range(count))
        assert np.bincount(np.concatenate([b.y[b.y >= 0] for b in batches.epoch(epoch)])).tolist() == lengths.tolist()


def test_chats_are_packed_into_one_shape_with_little_padding():
    lengths = np.random.default_rng(0).integers(30, 300, 100)
    batches = Packed(_Numbered(lengths), 4, shuffle=True, augment=True)
    epochs = [list(each.epoch(epoch)) for each in (batches, dataclasses.replace(batches, seed=1)) for epoch in range(3)]
    (shape,) = {batch.y.shape for epoch in epochs for batch in epoch}
    assert 25 * np.prod(shape) < 1.04 * lengths.sum()
    assert len({frozenset(frozenset(batch.y.flat) for batch in epoch) for epoch in epochs}) == 6


def test_a_run_resumes_exactly_and_shows_its_speed(tmp_path, capsys):
    folder, path = chat_folder(tmp_path / "m"), write_lines(tmp_path / "c.jsonl", random_chats(20))

    def run(checkpoint, *callbacks):
        model = compiled(folder, "adamw", lora=LoRA(rank=2), metrics=["accuracy"])
        options = {"epochs": 2, "batch_size": 4, "validation_split": 0.2, "checkpoint_every": 1}
        model.fit(TextFile(path), checkpoint=tmp_path / checkpoint, callbacks=callbacks, **options)
        return model.get_weights()

    def interrupt(run):
        if (run.epoch, run.step) == (1, 2):
            raise KeyboardInterrupt

    whole = run("whole")
    assert re.search(r"val_accuracy \S+  \d+ tokens/s", capsys.readouterr().err)
    with pytest.raises(KeyboardInterrupt):
        run("parts", LambdaCallback(on_train_step_begin=interrupt))
    np.testing.assert_equal(run("parts"), whole)
    write_lines(path, random_chats(20)[::-1])
    with pytest.raises(ValueError, match="training data"):
        run("parts")


def test_joined_files_and_weights_for_examples(tmp_path):
    model, chats = compiled(chat_folder(tmp_path / "m")), random_chats(4)
    first, second, both = (
        TextFile(write_lines(tmp_path / f"{at}.jsonl", some)) for at, some in enumerate([chats[:2], chats[2:], chats])
    )
    assert model.evaluate(first + second) == pytest.approx(model.evaluate(both))
    assert model.evaluate(both, sample_weight=[1, 1, 0, 0]) == pytest.approx(model.evaluate(first), 1e-5)


def test_lists_of_ids_are_checked_and_keep_their_own_masks(tmp_path):
    model, ids = compiled(llama_folder(tmp_path)), [IDS[0], IDS[1, :4], IDS[2, :5]]
    x = ids, [MASK[2], MASK[2, :4], MASK[2, :5]]
    expected = mean_loss(np.concatenate(model.predict(x)), np.concatenate(ids))
    assert model.evaluate(x, ids)["loss"] == pytest.approx(expected, 1e-5)
    with pytest.raises(ValueError, match="example 2"):
        model.fit(ids, [ids[0], ids[1] + 12, ids[2]])


def test_a_token_that_the_model_lacks_is_refused(tmp_path):
    model = compiled(chat_folder(tmp_path / "m"))
    model.tokenizer.add_tokens(["new"])
    with pytest.raises(ValueError, match="line 2: the tokenizer gives the id 259"):
        model.fit(TextFile(write_lines(tmp_path / "c.jsonl", [{"text": "old"}, {"text": "a new"}])))


@pytest.mark.parametrize("suffix", ["", ".onnx"])
def test_the_labels_entry_of_a_decoder_is_shifted(tmp_path, suffix):
    source = llama_folder(tmp_path / "m")
    if suffix:
        source = Model.load(source).export(tmp_path / f"m{suffix}").path
    model, labels = compiled(source), np.where(MASK, IDS, -100)
    logits, x = model.predict((IDS, MASK)), {"input_ids": IDS, "attention_mask": MASK}
    assert model.evaluate([x | {"labels": labels}])["loss"] == pytest.approx(
        mean_loss(logits[:, :-1], labels[:, 1:]), 1e-5
    )
    assert model.evaluate(x, labels)["loss"] == pytest.approx(mean_loss(logits, labels), 1e-5)
    shifted = model.train_step(x | {"labels": IDS}, sample_weight=MASK)
    assert shifted == pytest.approx(mean_loss(logits[:, :-1], labels[:, 1:]), 1e-5)


def test_the_labels_of_a_masked_language_model_stay(tmp_path):
    folder = bert_folder(tmp_path)
    change_json(folder / "config.json", architectures=["BertForMaskedLM"])
    tensors, head = safetensors.numpy.load_file(folder / "model.safetensors"), "cls.predictions"
    for part in ("weight", "bias"):
        tensors[f"{head}.transform.dense.{part}"] = tensors[f"bert.pooler.dense.{part}"]
        tensors[f"{head}.transform.LayerNorm.{part}"] = np.ones(8, np.float32)
    safetensors.numpy.save_file(tensors | {f"{head}.bias": np.zeros(12, np.float32)}, folder / "model.safetensors")
    model, batch = compiled(folder), {"input_ids": IDS, "attention_mask": MASK, "labels": IDS}
    assert model.evaluate([batch])["loss"] == pytest.approx(mean_loss(model.predict((IDS, MASK)), IDS), 1e-5)


def test_a_classifier_learns_from_a_table_and_answers_texts(tmp_path):
    texts, labels = ["the cat sat", "on mat", "cat .", "the mat sat on ."] * 4, ["yes", "no"] * 8
    (tmp_path / "t.csv").write_text("text,label\n" + "".join(f"{t},{label}\n" for t, label in zip(texts, labels)))
    model = compiled(bert_folder(tmp_path / "m"), "adam", learning_rate=0.03, metrics=["accuracy"])
    model.fit(TextFile(tmp_path / "t.csv"), epochs=40, verbose=False)
    assert [model.metadata["classes"][at] for at in model.predict(texts).argmax(1)] == labels
    np.testing.assert_allclose(model.predict(TextFile(tmp_path / "t.csv")), model.predict(np.array(texts)))
    assert model.evaluate(texts, labels) == model.evaluate(TextFile(tmp_path / "t.csv"))


def test_a_model_with_one_length_and_token_types(tmp_path):
    tokenizer = Model.load(bert_folder(tmp_path)).tokenizer
    graph = """<ir_version: 8, opset_import: ["": 17]>
    g (int64[n, 5] input_ids, int64[n, 5] token_type_ids, int64[n, 5] attention_mask) => (float[n, 5] y)
    <int64[1] hundred = {100}, float[12] table = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}> {
        words = Gather(table, input_ids)
        weighted = Mul(attention_mask, hundred)
        flags = Add(weighted, token_type_ids)
        offsets = Cast<to = 1>(flags)
        y = Add(words, offsets)
    }"""
    model = Model.load(onnx.parser.parse_model(graph).SerializeToString())
    with pytest.raises(ValueError, match="no tokenizer"):
        model.predict(["cat"])
    model.tokenizer = tokenizer
    tokenizer.enable_padding(length=9)
    with pytest.warns(UserWarning, match="example 2"):
        scores = model.predict(["cat", "the cat sat on"])
    assert scores.tolist() == [[102, 106, 103, 0, 0], [102, 105, 106, 107, 103]]


def test_a_decoder_from_onnx_takes_texts(tmp_path):
    model, data = compiled(chat_folder(tmp_path / "m")), TextFile(write_lines(tmp_path / "c.jsonl", random_chats(5)))
    exported = compiled(model.export(tmp_path / "m.onnx").path)
    exported.tokenizer = model.tokenizer
    texts = TextFile(write_lines(tmp_path / "t.jsonl", [{"text": f"{'ab' * n}<|im_end|>"} for n in range(1, 5)]))
    assert exported.evaluate(texts) == pytest.approx(model.evaluate(texts), 1e-5)
    with pytest.raises(ValueError, match=r"line 1: .*template"):
        exported.evaluate(data)


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_feature_cache_changes_nothing(tmp_path, shuffle):
    folder, data = chat_folder(tmp_path / "m"), TextFile(write_lines(tmp_path / "c.jsonl", random_chats(10)))
    options = {"epochs": 3, "batch_size": 4, "shuffle": shuffle, "validation_split": 0.2, "verbose": False}
    cached, plain = (
        compiled(folder, learning_rate=0.5, trainable="model.norm.*").fit(data, cache_features=flag, **options)
        for flag in (True, False)
    )
    assert cached["val_loss"] == pytest.approx(plain["val_loss"], 1e-5)
