"""What `predict` says of each example."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mstrain import Model
from mstrain.cli.console import note, printable
from mstrain.cli.task import scored_output

Answer = dict[str, Any]


def answers(model: Model, outputs: Any, count: int, names: list[str] | None) -> Iterator[Answer]:
    """The output of each of `count` examples, with its classes where it holds their scores."""
    arrays = outputs if isinstance(outputs, tuple) else (outputs,)
    for spec, array in zip(model.outputs, arrays):
        if array.shape[:1] != (count,):
            raise ValueError(
                f"output {spec.name!r}: expected a row for each of {count} examples, got shape {array.shape}"
            )
    keys = [spec.name for spec in model.outputs]
    plain = ({"output": dict(zip(keys, row)) if len(row) > 1 else row[0]} for row in zip(*arrays))
    position = scored_output(model)
    scores = None if position is None else _class_scores(model, arrays[position], names)
    if scores is None:
        return plain
    width, scale = scores.shape[-1], model.output_scale
    if names and len(names) != max(width, 2):
        raise ValueError(f"classes: expected {max(width, 2)} names for the model's outputs, got {len(names)}")
    if scale is None:
        doubt = "the model leaves it open whether its output holds logits or probabilities. Say which with --scores."
        if width == 1:
            raise ValueError(doubt)
        note(f"Note: no probabilities are given, as {doubt}")
    return (_classified(row, names, scale) | answer for row, answer in zip(scores, plain))


def _class_scores(model: Model, output: np.ndarray, names: list[str] | None) -> np.ndarray | None:
    """The output with its classes last, after any pixels or tokens. None if nothing shows that it holds class scores."""
    if model.metadata.get("regression"):
        return None
    axis = model.output_class_axis
    if axis is None or output.shape[axis] == output[0].size:
        is_row = output[0].squeeze().ndim <= 1 and (output[0].size > 1 or names or model.output_activation)
        return output.reshape(len(output), -1) if is_row else None
    return np.moveaxis(output, axis, -1) if names or model.output_activation == "softmax" else None


def _classified(scores: np.ndarray, names: list[str] | None, scale: str | None) -> Answer:
    shares = _probabilities(scores.astype(np.float64), scale)
    best = shares.argmax(axis=-1)
    if best.ndim:
        return {"classes": np.array(names, object)[best] if names else best}
    probability = None if scale is None else float(shares[best])
    return {"class": names[best] if names else int(best), "probability": probability}


def _probabilities(scores: np.ndarray, scale: str | None) -> np.ndarray:
    """The probabilities of the classes on the last axis. One score stands for the second of two classes."""
    if scale == "logits":
        if scores.shape[-1] == 1:
            scores = np.concatenate([np.zeros_like(scores), scores], axis=-1)
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)
    shares = np.exp(scores) if scale == "log-probabilities" else scores
    return np.concatenate([1 - shares, shares], axis=-1) if shares.shape[-1] == 1 else shares


def line(record: Mapping[str, Any]) -> str:
    """An example's location and prediction, separated by tabs."""
    place = record["file"] + (f":{record['example']}" if "example" in record else "")
    if "class" in record:
        cells = [record["class"], "?" if record["probability"] is None else f"{record['probability']:.3f}"]
    elif "classes" in record and record["classes"].ndim == 1:
        cells = list(record["classes"])
    elif "classes" in record:
        counts = Counter(record["classes"].ravel().tolist())
        cells = [f"{name} {count / counts.total():.1%}" for name, count in counts.most_common()]
    else:
        outputs = record["output"].values() if isinstance(record["output"], dict) else [record["output"]]
        cells = [" ".join(map(str, np.ravel(output))) for output in outputs]
    return "\t".join(map(printable, [place, *cells]))
