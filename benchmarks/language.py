"""LoRA on a language model, beside PEFT: python -m benchmarks.language [step] [epoch] [bfloat16] [memory] [large]

Both train adapters of rank 8 on every projection of SmolLM2-135M with AdamW, in float32 unless said. Each measurement
runs in a process of its own, with an empty compile cache.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.process import KEEP_HEAP, apart, megabytes, serve_call

MODEL, RANK, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 1e-4
CHATS, BATCH = 100, 4
WORDS = ("the", "parcel", "is", "on", "its", "way", "and", "will", "come", "soon", "to", "your", "door", "today")
TEMPLATE_TOKENS = 13
LARGE = {"words": 32_000, "width": 2048, "mlp": 5632, "layers": 22, "heads": 32, "key_heads": 4}
"""The sizes of TinyLlama, which has 1.1 billion weights."""


def random_ids(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(30_000, size=shape)


def measured(run, times: int) -> dict:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return {"first": seconds[0], "later": statistics.median(seconds[1:]), "peak": megabytes("VmHWM") * 1e6 / 2**20}


def write_chats(path: str) -> None:
    """Of 30 to 300 tokens each. The question has a third of the words."""
    rng, lines = np.random.default_rng(0), []
    for length in rng.integers(30, 301, CHATS) - TEMPLATE_TOKENS:
        question, answer = map(" ".join, np.split(rng.choice(WORDS, length), [length // 3]))
        turns = {"system": "Help", "user": question, "assistant": answer}
        lines.append(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]}))
    Path(path).write_text("\n".join(lines))


def write_small(path: str) -> None:
    from mstrain import Model

    Model.load(f"hf://{MODEL}").quantize("int4").export(path)


def write_large(path: str) -> None:
    """A decoder whose matrices are random blocks of Q4_0."""
    import gguf

    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    words, width, mlp, layers, heads, key_heads = LARGE.values()
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(mlp)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    keys = width // heads * key_heads
    block = {"attn_q": width, "attn_k": keys, "attn_v": keys, "attn_output": width, "ffn_gate": mlp, "ffn_up": mlp}
    shapes = {"token_embd": (words, width), "output": (words, width)}
    norms = ["output_norm"]
    for layer in range(layers):
        shapes |= {f"blk.{layer}.{name}": (rows, width) for name, rows in block.items()}
        shapes[f"blk.{layer}.ffn_down"] = width, mlp
        norms += f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name, (rows, columns) in shapes.items():
        blocks = rng.integers(256, size=(rows, columns // 32, 18), dtype=np.uint8)
        blocks[..., :2] = rng.choice(np.float16([-0.004, 0.004]), (rows, columns // 32, 1)).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def our_model(source: str, budget: str | None = None, precision: str = "float32"):
    from mstrain import LoRA, Model

    model = Model.load(source)
    model.compile(
        "adamw", "cross_entropy", learning_rate=RATE, lora=LoRA(rank=RANK), memory_budget=budget, precision=precision
    )
    return model


def our_steps(shape: list[int], times: int, source: str = f"hf://{MODEL}", budget: str | None = None) -> dict:
    model, ids = our_model(source, budget), random_ids(*shape)
    x = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return measured(lambda: model.train_step(x, np.roll(ids, -1, axis=1)), times)


def our_epochs(path: str, precision: str = "float32") -> dict:
    from mstrain.data import TextFile

    model, chats = our_model(f"hf://{MODEL}", precision=precision), TextFile(path)
    return measured(lambda: model.fit(chats, batch_size=BATCH, verbose=False), 2)


def peft_step(precision: str = "float32"):
    """Return a function that takes one step on the arguments of a Transformers model."""
    import peft
    import torch
    import transformers

    from mstrain.kernels.target import thread_count

    torch.set_num_threads(thread_count())
    torch.set_flush_denormal(True)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, precision))
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], RATE, fused=True)

    def step(**arrays: np.ndarray) -> None:
        model(**{name: torch.from_numpy(array) for name, array in arrays.items()}, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peft_steps(shape: list[int], times: int) -> dict:
    step, ids = peft_step(), random_ids(*shape)
    return measured(lambda: step(input_ids=ids, labels=ids), times)


def peft_epoch(path: str, precision: str = "float32") -> float:
    """The seconds of one epoch after a first step. The chats are sorted by length, which pads the least."""
    import transformers

    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(MODEL), []
    for line in Path(path).read_text().splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        examples.append((ids, [1] * len(ids), [-100] * len(prompt) + ids[len(prompt) :]))
    examples.sort(key=lambda example: -len(example[0]))
    batches, fillers = [], {"input_ids": 0, "attention_mask": 0, "labels": -100}
    for start in range(0, len(examples), BATCH):
        columns, batch = zip(*examples[start : start + BATCH]), {}
        for (name, filler), rows in zip(fillers.items(), columns):
            batch[name] = np.array([row + [filler] * (len(rows[0]) - len(row)) for row in rows])
        batches.append(batch)
    step = peft_step(precision)
    step(**batches[0])
    start = time.perf_counter()
    for batch in batches:
        step(**batch)
    return time.perf_counter() - start


def report(what: str, ours: float, theirs: float | None = None, digits: int = 0) -> None:
    beside = f"{theirs:.{digits}f} | {theirs / ours:.2f}" if theirs else " | "
    print(f"| {what} | {ours:.{digits}f} | {beside} |", flush=True)


def step(folder: str) -> None:
    ours, theirs = apart(our_steps, [2, 256], 7), apart(peft_steps, [2, 256], 7, **KEEP_HEAP)
    report("A step on 2 x 256 tokens, s", ours["later"], theirs["later"], 2)


def epoch(folder: str) -> None:
    write_chats(path := f"{folder}/chats.jsonl")
    ours = apart(our_epochs, path)
    report(f"An epoch over {CHATS} chats, s", ours["later"], apart(peft_epoch, path, **KEEP_HEAP), 1)
    report("What an empty compile cache adds, s", ours["first"] - ours["later"], digits=1)


def bfloat16(folder: str) -> None:
    write_chats(path := f"{folder}/chats.jsonl")
    ours, theirs = apart(our_epochs, path, "bfloat16"), apart(peft_epoch, path, "bfloat16", **KEEP_HEAP)
    report(f"An epoch over {CHATS} chats in bfloat16, s", ours["later"], theirs, 1)


def memory(folder: str) -> None:
    report("Peak RSS on 1,024 tokens, MiB", *(apart(steps, [1, 1024], 2)["peak"] for steps in (our_steps, peft_steps)))
    apart(write_small, path := f"{folder}/small.gguf")
    report('From Q4_0 with `memory_budget="256MB"`, MiB', apart(our_steps, [1, 1024], 2, path, "256MB")["peak"])


def large(folder: str) -> None:
    apart(write_large, path := f"{folder}/large.gguf")
    for budget in (None, "2GB"):
        found = apart(our_steps, [1, 512], 2, path, budget)
        report(f"1.1 billion weights in Q4_0 on 512 tokens, budget {budget}: peak RSS, MiB", found["peak"])
        report("A step of that, s", found["later"], digits=1)


SUITES = {suite.__name__: suite for suite in (step, epoch, bfloat16, memory, large)}

if __name__ == "__main__" and not serve_call(globals()):
    if not SUITES.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    print("| | mstrain | PEFT | Ratio |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in sys.argv[1:] or SUITES:
            SUITES[chosen](scratch)
