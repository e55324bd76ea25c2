"""The commands on language models and text classifiers."""

import io
from pathlib import Path

import pytest

from mstrain import Model
from tests.data.text.models import chat, chat_folder, write_lines
from tests.formats.hugging_face.files import bert_folder

TEXTS = {"the cat sat": "pet", "on mat": "home", "cat .": "pet", "the mat .": "home"}


@pytest.fixture
def chats():
    chat_folder(Path("base"))
    return write_lines(Path("chats.jsonl"), [chat("hi", "yo")] * 4)


@pytest.fixture
def table():
    Path("t.csv").write_text("review,topic\n" + "".join(f"{text},{label}\n" for text, label in TEXTS.items()) * 5)
    return "t.csv"


def test_a_model_learns_its_answer_and_gives_it(run, chats, monkeypatch):
    logs = run("train", "base", chats, "--out", "tuned", "--epochs", 60, "--learning-rate", 0.03, "--json")
    assert logs["accuracy"] == 1
    assert run("generate", "tuned", "hi") == "yo\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\ny"))
    assert run("generate", "tuned", "-", "--raw", "--json") == {"text": "o"}


def test_lora_writes_adapters_unless_they_are_merged(run, chats):
    options = "base", chats, "--lora", 2, "--learning-rate", 0.05
    assert "Wrote the adapters to adapter" in run("train", *options, "--out", "adapter")
    assert "Wrote merged" in run("train", *options, "--merge", "--out", "merged")
    adapted = run("evaluate", "base", chats, "--adapter", "adapter", "--json")
    assert adapted == pytest.approx(run("evaluate", "merged", chats, "--json"), 1e-4)
    assert adapted["loss"] < run("evaluate", "base", chats, "--json")["loss"]
    model = Model.load("base")
    model.load_adapter("adapter")
    answer = run("generate", "base", "hi", "--adapter", "adapter", "--max-tokens", 3, "--json")["text"]
    assert answer == model.generate([{"role": "user", "content": "hi"}], max_tokens=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train base chats.jsonl --merge --out m", "--merge: it applies to the adapters of --lora"),
        ("train base chats.jsonl --lora 2 --out base", "the adapters would replace the model"),
        ("train base chats.jsonl --lora 2 --out chats.jsonl/", "expected a folder"),
        ("train base chats.jsonl --flip --out m", "--flip does not apply"),
        ("train base chats.jsonl --max-length 1 --out m", "--max-length: expected"),
        ("predict base hello", "Use mstrain generate"),
        ("generate base hi --raw --system x", "--system: "),
    ],
)
def test_refusals(run, chats, arguments, message):
    assert message in run(*arguments.split(), status=1)


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("BertForSequenceClassification", ["--new-head", "--trainable", "*", "--out", "mine"]),
        ("BertModel", ["--lora", 4, "--out", "mine.onnx"]),
    ],
)
def test_a_classifier_from_a_table(run, table, head, options):
    bert_folder(Path("base"), architectures=[head], hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    logs = run("train", "base", table, "--epochs", 60, "--learning-rate", 0.02, *options, "--json")
    assert (logs["classes"], logs["val_accuracy"]) == (["home", "pet"], 1)
    Path("new.txt").write_text("\n".join(TEXTS))
    for data in (list(TEXTS), ["new.txt"]):
        assert [each["class"] for each in run("predict", options[-1], *data, "--json")] == list(TEXTS.values())
    assert run("evaluate", options[-1], table, "--json")["accuracy"] == 1
    assert "missing.csv: No such file" in run("predict", options[-1], "missing.csv", status=1)
