"""The files that `predict` writes. Each is written as the answers come, and appears whole or not at all."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mstrain.cli import answers, console
from mstrain.cli.answers import Answer
from mstrain.files import replacing


def write(path: str, records: Iterator[Answer], count: int) -> None:
    """Write `count` records in the form that the suffix of `path` names."""
    suffix = Path(path).suffix.lower()
    if suffix != ".npy" and suffix not in _TEXTS:
        raise ValueError(f"--out: expected a name that ends in {', '.join(_TEXTS)} or .npy, got {path!r}")
    records = _with_own_errors(records)
    with replacing(path) as file:
        if suffix == ".npy":
            file.writelines(_array(records, count))
        else:
            file.writelines(text.encode(errors="backslashreplace") for text in _TEXTS[suffix](records))


def _with_own_errors(records: Iterator[Answer]) -> Iterator[Answer]:
    """`replacing` would blame the file that is written for an input that cannot be read."""
    try:
        yield from records
    except OSError as error:
        raise ValueError(console.explain(error, ())) from error


def _array(records: Iterator[Answer], count: int) -> Iterator[bytes]:
    """The model's output as a .npy file."""
    shape = None
    for record in records:
        output = record["output"]
        if isinstance(output, dict):
            raise ValueError(f"--out: a .npy file holds one output. Choose one of {', '.join(output)} with --outputs.")
        if shape is None:
            shape, header = output.shape, io.BytesIO()
            layout = {"descr": output.dtype.str, "fortran_order": False, "shape": (count, *shape)}
            np.lib.format.write_array_header_1_0(header, layout)
            yield header.getvalue()
        if output.shape != shape:
            raise _uneven(record)
        yield output.tobytes()


def _table(records: Iterator[Answer], delimiter: str) -> Iterator[str]:
    """A header, then each example's place and its class, its classes or its outputs."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    shapes = None
    for record in records:
        columns = _columns(record)
        if shapes is None:
            shapes = {name: values.shape for name, values in columns.items()}
            writer.writerow(["file", "example", *(name for each in columns.items() for name in _names(*each))])
        if {name: values.shape for name, values in columns.items()} != shapes:
            raise _uneven(record)
        cells = ("" if value is None else str(value) for values in columns.values() for value in values.flat)
        writer.writerow([record["file"], record.get("example"), *cells])
        yield text.getvalue()
        text.seek(0)
        text.truncate()


def _columns(record: Answer) -> dict[str, np.ndarray]:
    columns: dict[str, Any] = {
        key: record[key] for key in ("class", "probability", "classes", "error") if key in record
    }
    if not columns:
        columns = record["output"] if isinstance(record["output"], dict) else {"output": record["output"]}
    return {name: np.asarray(values) for name, values in columns.items()}


def _names(name: str, values: np.ndarray) -> list[str]:
    return [name] if values.size == 1 else [f"{name}_{position}" for position in range(values.size)]


def _uneven(record: Answer) -> ValueError:
    return ValueError(f"--out: {answers.place(record)} has another shape than the examples before it. Write .jsonl.")


_TEXTS: dict[str, Callable[[Iterator[Answer]], Iterable[str]]] = {
    ".csv": lambda records: _table(records, ","),
    ".tsv": lambda records: _table(records, "\t"),
    ".txt": lambda records: (f"{answers.line(record)}\n" for record in records),
    ".json": console.json_text,
    ".jsonl": lambda records: (text for record in records for text in console.json_text(record)),
}
