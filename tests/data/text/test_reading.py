"""What `TextFile` makes of files: tokens, labels, reports and refusals."""

import re

import numpy as np
import pytest

from mstrain import Model
from mstrain.data import TextFile
from tests.data.text.models import CHATML, END, OPENING, chat, chat_folder, write_lines
from tests.formats.hugging_face.files import WORDS, bert_folder

TWO_TURNS = chat("Yes?", "Yes", "Wie? \u2028", "Ça va 🙂")
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return Model.load(chat_folder(tmp_path_factory.mktemp("decoder"), opens=True))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return Model.load(bert_folder(tmp_path_factory.mktemp("classifier")))


def examples(model, data):
    """The text of each example's input, and that of its labels."""
    data = model.tokenize(data)
    x, y = data.take(np.arange(len(data)))
    for ids, labels in zip(x["input_ids"], y):
        assert ((labels[:-1] == ids[1:]) | (labels[:-1] == -100)).all()
    inputs = model.tokenizer.decode_batch([ids.tolist() for ids in x["input_ids"]], skip_special_tokens=False)
    return inputs, model.tokenizer.decode_batch([row[row != -100].tolist() for row in y], skip_special_tokens=False)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, f"Yes{END}Ça va 🙂{END}"),
        # Only a last answer has reasoning, as in Qwen3.
        (
            CHATML.replace("{{ m.content", "{% if loop.last and m.role != 'user' %}(hm){% endif %}{{ m.content"),
            f"Yes{END}(hm)Ça va 🙂{END}",
        ),
        # Generation starts with words that no finished answer has.
        (CHATML.replace("assistant\n", "assistant\n<think>"), f"Yes{END}Ça va 🙂{END}"),
        # The prompt for an answer is always there, as in Llama 3's first template.
        (CHATML.replace(PROMPT, "<|im_start|>assistant\n{{ '' }}"), f"Yes{END}Ça va 🙂{END}"),
        (
            "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]"
            "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
            f" Yes{END} Ça va 🙂{END}",
        ),
        (
            "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ 'assistant:' * add_generation_prompt }}",
            f"Yes;Ça va 🙂;{END}",
        ),
    ],
)
def test_all_answers_count_with_their_end_tokens(tmp_path, template, expected):
    model = Model.load(chat_folder(tmp_path, template))
    assert examples(model, TextFile(write_lines(tmp_path / "c.jsonl", [TWO_TURNS])))[1] == [expected]


def test_a_template_that_hides_an_answer_is_refused(tmp_path):
    model = Model.load(chat_folder(tmp_path, "{{ messages[-1].content }}<|im_end|>"))
    with pytest.raises(ValueError, match="line 1: the answer in message 2 cannot be found"):
        model.tokenize(TextFile(write_lines(tmp_path / "c.jsonl", [TWO_TURNS])))


def test_prompts_and_texts(decoder, tmp_path):
    messages = TWO_TURNS["messages"]
    records = [
        {"prompt": "1+1=", "completion": "2"},
        {"text": "ab"},
        {"prompt": messages[:3], "completion": messages[3:]},
    ]
    inputs, labels = examples(decoder, TextFile(write_lines(tmp_path / "c.jsonl", records)))
    assert inputs[:2] == [f"{OPENING}1+1=2", f"{OPENING}ab"]
    assert inputs[2].startswith("<|im_start|>user\nYes?")
    assert labels == [f"2{END}", f"ab{END}", f"Ça va 🙂{END}"]


@pytest.mark.parametrize("limit", [4, 7, 16, 40])
def test_long_examples_are_reported_and_keep_their_answers(decoder, tmp_path, limit):
    records = [{"text": "a"}, chat("q" * 50, "short", "again", "long " * 12), {"prompt": "p" * 50, "completion": "ok"}]
    data = TextFile(write_lines(tmp_path / "c.jsonl", records), max_length=limit)
    with pytest.warns(
        UserWarning, match=f"2 of 3 examples are longer than the max_length of {limit} tokens: lines 2, 3"
    ):
        inputs, labels = examples(decoder, data)
    assert "".join(labels) == f"a{END}short{END}{'long ' * 12}{END}ok{END}"
    assert inputs[-1].startswith(OPENING)
    assert decoder.tokenize(data).lengths.max() < limit
    assert data.too_long == [2, 3]


def test_plain_text_runs_on_for_a_decoder(decoder, tmp_path):
    (tmp_path / "t.txt").write_bytes(b"\xef\xbb\xbfone two\r\n\r\nthree four five\r\n")
    inputs, labels = examples(decoder, TextFile(tmp_path / "t.txt", max_length=10))
    assert len(inputs) > 2
    assert "".join(labels) == f"one two\n\nthree four five\n{END}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "expected a JSON object"),
        ('["a"]', "expected a JSON object"),
        ('{"text": "\\ud83d"}', "surrogates"),
        ('{"text": 3}', "expected text as 'text', got 3"),
        ('{"prompt": "a"}', "got 'prompt'"),
        ('{"prompt": "a", "completion": ""}', "expected text as 'completion'"),
        ('{"messages": "a"}', "expected a list of messages"),
        ('{"messages": [{"from": "gpt", "value": "a"}]}', "a 'role' and a 'content'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "has no answer"),
        ('{"messages": [{"role": "Assistant", "content": "a"}]}', "Did you mean 'assistant'"),
        ('{"messages": [{"role": "assistant", "content": null}]}', "expected text as its 'content'"),
        ('{"text": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "c.jsonl").write_bytes(f'{{"text": "a"}}\n\n{line}\n'.encode("latin-1"))
    with pytest.raises(ValueError, match=f"c.jsonl, line 3: .*{re.escape(message)}"):
        TextFile(tmp_path / "c.jsonl")


@pytest.mark.parametrize(
    ("name", "contents", "options"),
    [
        ("t.csv", "text,label\nthe cat,yes\non mat,no\nthe mat,no\n", {}),
        (
            "t.csv",
            '\ufeffReviews\r\n\r\nid;Label;Text\r\n1;yes;"the\r\ncat"\r\n2;no;on mat\r\n;;\r\n3;no;the mat\r\n',
            {},
        ),
        ("t.tsv", "no\tthe cat\nyes\ton mat\nyes\tthe mat\nno\tcat\n", {}),
        ("t.csv", "a,b\nthe cat,1\non mat,0\nthe mat,0\n", {"text": "a"}),
        ("t.csv", "v1,v2\nyes,the cat\nno,on mat\nno,the mat\n", {}),
        ("t.csv", "a,b,c\nthe cat,sat on,yes\non mat,sat on,no\nthe mat,cat sat,no\n", {"text": "a", "label": 3}),
        (
            "t.jsonl",
            "".join(f'{{"text": "{t}", "label": {n}}}\n' for t, n in [("the cat", 1), ("on mat", 0), ("the mat", 0)]),
            {},
        ),
    ],
)
def test_tables(classifier, tmp_path, name, contents, options):
    (tmp_path / name).write_bytes(contents.encode())
    data = classifier.tokenize(TextFile(tmp_path / name, **options))
    x, y = data.bind(classifier.inputs, classifier.metadata).take(np.arange(3))
    assert [" ".join(WORDS[at] for at in ids[1:-1]) for ids in x["input_ids"]] == ["the cat", "on mat", "the mat"]
    assert y.tolist() == ([0, 1, 1] if name == "t.tsv" else [1, 0, 0])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("text,label\nthe, cat,yes\n", "row 2: expected 2 cells, got 3"),
        ('text,label\n"the cat,yes\non mat,no\n', "row 2: .* quotation mark"),
        ("text,label\nthe cat,yes\n,no\n", "row 3, column 'text': the text is missing"),
        ("text,label\nthe cat,yes\non mat,\n", "row 3, column 'label': the label is missing"),
        ("a,b,label\nthe cat,on mat,yes\n", "name the column of texts"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, contents, message):
    (tmp_path / "t.csv").write_text(contents)
    with pytest.raises(ValueError, match=message):
        _ = TextFile(tmp_path / "t.csv").labels


def test_a_class_may_have_the_name_of_a_missing_value(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\nthe cat,none\non mat,spam\n")
    assert TextFile(tmp_path / "t.csv", classes=["spam", "none"]).labels.tolist() == [1, 0]


def test_a_long_text_keeps_its_closing_token(classifier, tmp_path):
    (tmp_path / "t.txt").write_text("cat\n" + "the " * 20)
    with pytest.warns(UserWarning, match="1 of 2 examples .* of 10 tokens: line 2"):
        x, _ = classifier.tokenize(TextFile(tmp_path / "t.txt")).take(np.array([1]))
    assert [WORDS[at] for at in x["input_ids"][0]] == ["[CLS]", *["the"] * 8, "[SEP]"]


def test_data_that_does_not_suit_the_model(decoder, classifier, tmp_path):
    chats = TextFile(write_lines(tmp_path / "c.jsonl", [TWO_TURNS]))
    with pytest.raises(ValueError, match="line 1: only a decoder"):
        classifier.tokenize(chats)
    with pytest.raises(ValueError, match="needs a model that takes token ids"):
        Model.load("examples/digits.ms").tokenize(chats)
    with pytest.raises(ValueError, match="has labels, but the model writes text"):
        decoder.tokenize(TextFile(write_lines(tmp_path / "l.jsonl", [{"text": "a", "label": 1}]), label="label"))
