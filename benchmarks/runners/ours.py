"""mstrain, through its public API.

Modes: "train", "bfloat16" (the same in that precision), "predict", "int8" (the same, calibrated), "call" (the model on one
example), "steps" (an epoch of `train_step`), "fit" (the same with the progress bar and a metric), "stored" (a `.ms`
training graph as it is) and "restated" (the same file, differentiated afresh).
"""

import contextlib
import os
from pathlib import Path

import jax
import numpy as np

import mstrain
from benchmarks.job import Job, Subject
from benchmarks.workloads import CLASSES, WORKLOADS, batches

VERSION = f"on JAX {jax.__version__}"
_EPOCH_STEPS = 400


def load(name: str, path: Path, **options) -> mstrain.Model:
    """Load a workload's ONNX file and set up its training."""
    workload, model = WORKLOADS[name], mstrain.Model.load(path)
    frozen = {"trainable": workload.trainable, "freeze_batch_norm": True} if workload.trainable else {}
    optimizer = mstrain.Optimizer(workload.optimizer, clip_norm=workload.clip_norm)
    model.compile(optimizer, "cross_entropy", learning_rate=workload.rate, **frozen, **options)
    return model


def _from_stored_graph(job: Job) -> Subject:
    model, rng = mstrain.Model.load(job.file), np.random.default_rng(0)
    if job.mode == "restated":
        model.compile(trainable=["*"])
    shape = model.inputs[0].shape
    data = [(rng.standard_normal(shape, np.float32), rng.integers(CLASSES, size=shape[0])) for _ in range(4)]
    return Subject(VERSION, model.train_step, data)


def start(job: Job) -> Subject:
    if job.file:
        return _from_stored_graph(job)
    path = job.onnx
    if job.mode == "train":
        return Subject(VERSION, load(job.name, path).train_step, job.batches())
    if job.mode == "bfloat16":
        return Subject(VERSION, load(job.name, path, precision=job.mode).train_step, job.batches())
    if job.mode in ("predict", "int8"):
        model = mstrain.Model.load(path)
        return job.predictor(VERSION, lambda x: model.predict(x, batch_size=len(x)))
    if job.mode == "call":
        return job.predictor(VERSION, mstrain.Model.load(path))

    model, epoch = (
        load(job.name, path, metrics=["accuracy"] if job.mode == "fit" else []),
        batches(job.name, _EPOCH_STEPS),
    )
    if job.mode == "steps":
        return Subject(VERSION, lambda: np.mean([model.train_step(*b) for b in epoch]), [()], steps=len(epoch))
    x, y = map(np.concatenate, zip(*epoch))

    def fit() -> float:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
            return model.fit(x, y, batch_size=job.workload.batch)["loss"][-1]

    return Subject(VERSION, fit, [()], steps=len(epoch))
