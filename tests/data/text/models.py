"""Tiny language models with a tokenizer of single bytes, and files for them."""

import json

import numpy as np
import tokenizers

from tests.formats.hugging_face.files import llama_folder, write_json

START, END, OPENING = "<|im_start|>", "<|im_end|>", "<s>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_folder(folder, template=CHATML, *, opens=False, **settings):
    """`opens` makes the tokenizer put `OPENING` before a text."""
    llama_folder(folder, words=259, width=16, eos_token_id=257, **settings)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(letters, range(256))), []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END, OPENING])
    if opens:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{OPENING} $A", special_tokens=[(OPENING, 258)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": END, "bos_token": OPENING, "chat_template": template})
    return folder


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]}


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def random_chats(count, longest=20):
    rng = np.random.default_rng(0)
    return [
        chat(*("".join(rng.choice(list("abc"), size)) for size in rng.integers(1, longest, 2))) for _ in range(count)
    ]
