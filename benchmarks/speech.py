"""Fine-tuning wav2vec2-base-960h with CTC on 200 clips of 1 to 8 s: python -m benchmarks.speech [steps] [batch size]

It needs espeak-ng, which speaks the clips, PyTorch and Transformers. It counts the compilations of a whole epoch, and
holds the losses of its first `steps` against PyTorch's on the same padded batches. An epoch has 200 / batch size steps.
"""

import gc
import io
import subprocess
import sys
import time
import wave
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from scipy.signal import resample_poly

import mstrain
from mstrain.callbacks import LambdaCallback
from mstrain.data.batches import Arrays, RawBatch
from mstrain.data.buckets import batches_of
from mstrain.data.ragged import Ragged
from mstrain.session.programs import program

NAME, CLIPS, SAMPLE_RATE, RATE = "facebook/wav2vec2-base-960h", 200, 16000, 1e-5
MOST_COMPILATIONS = 8
WORDS = "open close the a green small window door garden light turn on off please now kitchen river under seven".split()  # noqa: SIM905
# PyTorch draws other random numbers, so the comparison goes without them.
DROPOUTS = ("hidden", "attention", "activation", "feat_proj", "final")
WITHOUT_CHANCE = {"apply_spec_augment": False, "layerdrop": 0.0} | {f"{name}_dropout": 0.0 for name in DROPOUTS}


def spoken(text: str) -> np.ndarray:
    """At 16 kHz, with the mean 0 and variance 1 that the model was trained on."""
    with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", text]))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32)
        samples = resample_poly(samples, SAMPLE_RATE, file.getframerate())
    return (samples - samples.mean()) / samples.std()


def clips_and_labels() -> tuple[list[np.ndarray], list[np.ndarray]]:
    rng, tokenizer = np.random.default_rng(0), transformers.AutoTokenizer.from_pretrained(NAME)
    x, y = [], []
    while len(x) < CLIPS:
        text = " ".join(rng.choice(WORDS, rng.integers(2, 24)))
        if 1 <= len(clip := spoken(text)) / SAMPLE_RATE <= 8:
            x.append(clip)
            y.append(np.array(tokenizer(text.upper()).input_ids))
    return x, y


def load() -> Any:
    return transformers.Wav2Vec2ForCTC.from_pretrained(NAME, **WITHOUT_CHANCE).eval()


def in_mstrain(x: list, y: list, batches: list[RawBatch], steps: int, batch_size: int) -> tuple[list[float], int]:
    """The mean loss after each step, and the compilations."""
    model = mstrain.Model.from_torch(load(), x[0][None])
    gc.collect()
    model.compile("adam", "ctc", learning_rate=RATE)
    means, ends = [], [time.perf_counter()]

    def note(run: Any) -> None:
        means.append(run.logs["loss"])
        ends.append(time.perf_counter())
        if len(means) == steps:
            run.request_stop()

    with mock.patch.object(program, "compile_spec", wraps=program.compile_spec) as compiler:
        callback = LambdaCallback(on_train_step_end=note)
        model.fit(x, y, batch_size=batch_size, callbacks=[callback], cache_features=False, verbose=False)
        # The steps that the rest of the epoch would compile.
        session = model._compiled("fit")
        for batch in batches[steps:]:
            session.steps.for_batch(session.goal, session.check(*batch))
    print("mstrain's seconds for each step, with compiling:", np.diff(ends).round(1))
    return means, compiler.call_count


def in_pytorch(batches: list[RawBatch], dtype: torch.dtype) -> np.ndarray:
    gc.collect()
    module = load().to(dtype)
    optimizer, losses, ends = torch.optim.Adam(module.parameters(), RATE), [], [time.perf_counter()]
    for (x,), y, _ in batches:
        scores = module(torch.tensor(np.asarray(x), dtype=dtype)).logits.log_softmax(-1).transpose(0, 1)
        frames = module._get_feat_extract_output_lengths(torch.tensor(x.shapes[:, 0]))
        loss = torch.nn.functional.ctc_loss(scores, torch.tensor(np.asarray(y)), frames, torch.tensor(y.shapes[:, 0]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    print(f"PyTorch's seconds for each step in {dtype}:", np.diff(ends).round(1))
    return np.array(losses)


def main(steps: int = 5, batch_size: int = 4) -> None:
    x, y = clips_and_labels()
    data = Arrays((Ragged.of("x", x),), Ragged.of("y", y))
    batches = list(batches_of(data, batch_size, shuffle=True).epoch())
    print("Padded shapes:", sorted({(batch.x[0].shape, batch.y.shape) for batch in batches}), flush=True)
    means, compilations = in_mstrain(x, y, batches, steps, batch_size)
    counts = np.array([len(batch.y) for batch in batches[:steps]])
    ours = np.diff(means * counts.cumsum(), prepend=0) / counts
    print(f"Compilations: {compilations}\nmstrain's losses: {ours.round(5)}", flush=True)
    single, exact = (in_pytorch(batches[:steps], dtype) for dtype in (torch.float32, torch.float64))
    print(f"PyTorch's losses: {single.round(5)}\nIn float64: {exact.round(5)}")
    for name, losses in (("mstrain", ours), ("PyTorch", single)):
        print(f"{name} lies within {abs(losses / exact - 1).max():.1e} of float64")
    if compilations > MOST_COMPILATIONS:
        sys.exit(f"Expected at most {MOST_COMPILATIONS} compilations")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
