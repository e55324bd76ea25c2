"""The commands. Each returns its result, and the same as text."""

import dataclasses
import json
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mstrain import Model
from mstrain.cli import sources, task
from mstrain.cli.console import note, printable
from mstrain.data import Loader

Result = tuple[Any, str]

_MOST_LISTED = 20


def inspect(options: Namespace) -> Result:
    model = Model.load(options.model)
    if options.dot:
        model.draw(options.dot)
    sides = {"inputs": model.inputs, "outputs": model.outputs}
    result: dict[str, Any] = {
        side: [{"name": spec.name, "shape": spec.shape, "dtype": str(spec.dtype)} for spec in specs]
        for side, specs in sides.items()
    }
    result["weights"] = {name: values.shape for name, values in model.get_weights().items()}
    result |= {"training_graph": model.has_stored_loss, "metadata": model.metadata}
    lines = model.summary().split("\n")
    lines += [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in model.metadata.items()]
    return result, "\n".join(map(printable, lines))


def convert(options: Namespace) -> Result:
    report = Model.load(options.model).export(options.out, quantize=options.quantize)
    result = {"out": report.path, "bytes": report.size, "weight_error": report.weight_error}
    return result, f"Wrote {printable(dataclasses.replace(report, notes=()))}"


def train(options: Namespace) -> Result:
    model, data = Model.load(options.model), sources.open_data(options.data, options)
    trainable = options.trainable
    if options.new_head:
        # Binding settles which column of a table holds the labels.
        kept = {key: value for key, value in model.metadata.items() if key != "classes"}
        job = task.for_new_head(data.bind(model.inputs, kept), options.loss)
        model = model.replace_head(job.outputs)
        model.metadata.pop("regression", None)
        trainable = trainable and [*trainable, "head.weight", "head.bias"]
    else:
        job = task.for_model(model, data, options.loss)
    head_alone = options.new_head and not trainable
    rate = 0.003 if head_alone and options.learning_rate is None else options.learning_rate
    _compile(model, job, options, learning_rate=rate, trainable=trainable, memory_budget=options.memory_budget)
    _try_export(model, options.out)

    metadata = job.data.bind(model.inputs, model.metadata).metadata
    note(
        f"Training on {len(job.data)} examples"
        + (f", {options.validation_split:.0%} held out" * bool(options.validation_split))
    )
    history = model.fit(
        job.data,
        epochs=(20 if head_alone else 10) if options.epochs is None else options.epochs,
        batch_size=options.batch_size,
        validation_split=options.validation_split or None,
        checkpoint=options.checkpoint,
        seed=options.seed,
    )
    if job.metric != "accuracy":
        model.metadata["regression"] = True
    model.export(options.out)
    logs = {name: values[-1] for name, values in history.items()}
    held_out = {name.removeprefix("val_"): value for name, value in logs.items() if name.startswith("val_")}
    lines = [
        *_preparation(metadata),
        *_scores(held_out or logs, "Held-out " if held_out else "Training "),
        f"Wrote {options.out}",
    ]
    return {"out": options.out, **logs, **metadata, "history": history}, "\n".join(map(printable, lines))


def evaluate(options: Namespace) -> Result:
    model = Model.load(options.model)
    job = task.for_model(model, sources.open_data(options.data, options), options.loss)
    _compile(model, job, options)
    _note_guesses(model, job.data)
    logs = model.evaluate(job.data, batch_size=options.batch_size)
    return logs, "\n".join(_scores(logs, ""))


def predict(options: Namespace) -> Result:
    model = Model.load(options.model)
    groups: list[tuple[Loader, list[dict[str, Any]]]] = []
    if images := list(filter(sources.is_images, options.data)):
        files = sources.open_images(images, options)
        groups.append((files, [{"file": path} for path in files.paths]))
    for path in [path for path in options.data if not sources.is_images(path)]:
        data = sources.open_data(path, options).unlabelled()
        groups.append((data, [{"file": path, "example": number + 1} for number in range(len(data))]))
    records = []
    for data, places in groups:
        data = data.bind(model.inputs, model.metadata)
        _note_guesses(model, data)
        answers = _answers(model, model.predict(data, batch_size=options.batch_size), data.metadata.get("classes"))
        records += [place | answer for place, answer in zip(places, answers, strict=True)]
    return records, "" if options.json else "\n".join(map(_line, records))


def _compile(model: Model, job: task.Task, options: Namespace, **settings: Any) -> None:
    loss = options.loss if model.has_stored_loss else job.loss
    model.compile(
        loss=loss, metrics=[job.metric], **{name: value for name, value in settings.items() if value is not None}
    )


def _try_export(model: Model, out: str) -> None:
    """Fail now, not after training, if the model cannot be written."""
    target = Path(out)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"--out: expected a file in a folder that exists, got {out!r}")
    with (
        tempfile.TemporaryDirectory(prefix=".mstrain-", dir=target.parent) as folder,
        warnings.catch_warnings(action="ignore"),
    ):
        model.export(Path(folder, target.name))


def _preparation(metadata: Mapping[str, Any]) -> Iterator[str]:
    if classes := metadata.get("classes"):
        more = f" and {len(classes) - _MOST_LISTED} more" * (len(classes) > _MOST_LISTED)
        yield f"Classes: {', '.join(classes[:_MOST_LISTED])}{more}"
    if image := metadata.get("image"):
        yield "Images: {} by {}, normalisation: {normalize}".format(*image["size"], **image)
    if table := metadata.get("table"):
        yield f"Label column: {table['label']}, normalisation: {'standardized' if 'mean' in table else 'none'}"


def _note_guesses(model: Model, data: Loader) -> None:
    """Tell the preprocessing, unless it is the one that the model records."""
    for line in _preparation(
        {key: value for key, value in data.metadata.items() if key not in (*model.metadata, "table")}
    ):
        note(line)


def _scores(logs: Mapping[str, float], prefix: str) -> list[str]:
    return [f"{prefix}{name}: {value:{'.2%' if name == 'accuracy' else '.4g'}}" for name, value in logs.items()]


def _answers(model: Model, outputs: Any, names: list[str] | None) -> Iterator[dict[str, Any]]:
    """Each example's output, with its class and that class's probability where it is a row of scores."""
    if isinstance(outputs, tuple):
        yield from ({"output": dict(zip((spec.name for spec in model.outputs), row))} for row in zip(*outputs))
        return
    activation = model.output_activation
    for output in outputs:
        scores = np.atleast_1d(output.squeeze()).astype(np.float64)
        is_scores = scores.ndim == 1 and output.dtype.kind == "f" and not model.metadata.get("regression")
        if not is_scores or (len(scores) == 1 and not (names or activation)):
            yield {"output": output}
            continue
        if len(scores) == 1:
            scores = np.array([1 - scores[0] if activation else 0, scores[0]])
        if names and len(names) != len(scores):
            raise ValueError(f"classes: expected {len(scores)} names for the model's outputs, got {len(names)}")
        best = int(scores.argmax())
        chance = scores[best] if activation else 1 / np.exp(scores - scores[best]).sum()
        yield {"class": names[best] if names else best, "probability": chance, "output": output}


def _line(record: Mapping[str, Any]) -> str:
    place = record["file"] + (f":{record['example']}" if "example" in record else "")
    if "class" in record:
        cells = [record["class"], f"{record['probability']:.3f}"]
    else:
        outputs = record["output"].values() if isinstance(record["output"], dict) else [record["output"]]
        cells = [" ".join(map(str, np.ravel(output))) for output in outputs]
    return "\t".join(map(printable, [place, *cells]))
