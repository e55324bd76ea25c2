"""What `predict` says of each example."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mstrain import Model
from mstrain.cli.console import printable

Answer = dict[str, Any]


def answers(model: Model, outputs: Any, count: int, names: list[str] | None) -> Iterator[Answer]:
    """The output of each of `count` examples, with its class and that class's probability where it is a row of scores."""
    several = isinstance(outputs, tuple)
    for spec, array in zip(model.outputs, outputs if several else [outputs]):
        if array.shape[:1] != (count,):
            raise ValueError(
                f"output {spec.name!r}: expected a row for each of {count} examples, got shape {array.shape}"
            )
    if several:
        keys = [spec.name for spec in model.outputs]
        return ({"output": dict(zip(keys, row))} for row in zip(*outputs))
    activation, width = model.output_activation, outputs[0].size
    is_scores = outputs[0].squeeze().ndim <= 1 and outputs.dtype.kind == "f" and not model.metadata.get("regression")
    if not is_scores or (width == 1 and not (names or activation)):
        return ({"output": output} for output in outputs)
    if names and len(names) != max(width, 2):
        raise ValueError(f"classes: expected {max(width, 2)} names for the model's outputs, got {len(names)}")
    return (_classified(output, names, are_probabilities=activation is not None) for output in outputs)


def _classified(output: np.ndarray, names: list[str] | None, *, are_probabilities: bool) -> Answer:
    scores = output.ravel().tolist()
    if len(scores) == 1:
        scores.insert(0, 1 - scores[0] if are_probabilities else 0)
    top = max(scores)
    best = scores.index(top)
    probability = top if are_probabilities else 1 / sum(math.exp(score - top) for score in scores)
    return {"class": names[best] if names else best, "probability": probability, "output": output}


def line(record: Mapping[str, Any]) -> str:
    """An example's place and answer, parted by tabs."""
    place = record["file"] + (f":{record['example']}" if "example" in record else "")
    if "class" in record:
        cells = [record["class"], f"{record['probability']:.3f}"]
    else:
        outputs = record["output"].values() if isinstance(record["output"], dict) else [record["output"]]
        cells = [" ".join(map(str, np.ravel(output))) for output in outputs]
    return "\t".join(map(printable, [place, *cells]))
