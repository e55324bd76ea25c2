"""Checking and converting the arrays that users give for a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.graph import Graph, TensorSpec, narrow_dtype
from mstrain.graph.tensors import convert
from mstrain.passes.endings import rearranges


def numeric(name: str, values: Any) -> np.ndarray:
    """`values` as an array of numbers, without a copy where none is needed."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name}: expected an array, but its rows differ in length") from error
    # Kind "V" without fields is bfloat16 and its kin.
    if array.dtype.kind not in "biufV" or array.dtype.fields:
        raise TypeError(f"{name}: expected an array of numbers, got {type(values).__name__} of {array.dtype}")
    return array


def spell(shape: Sequence[Any]) -> str:
    return f"({', '.join('?' if size is None else str(size) for size in shape)}{',' * (len(shape) == 1)})"


class Inputs:
    """The inputs of one graph, and the ids that its tables have rows for."""

    def __init__(self, graph: Graph) -> None:
        self.specs = graph.inputs
        self.names = graph.input_names
        self._dtypes = [narrow_dtype(spec.dtype) for spec in self.specs]
        self._rows = [
            _table_rows(graph, spec.name) if np.dtype(spec.dtype).kind in "iu" else None for spec in self.specs
        ]

    def arrange(self, x: Any) -> tuple[np.ndarray, ...]:
        """One array for each input, from an array, a sequence in input order or a dict by name."""
        if isinstance(x, Mapping):
            for name in x:
                if name not in self.names:
                    raise ValueError(
                        f"x: the model has no input {name!r}, only {list(self.names)}."
                        f"{checks.suggestion(str(name), self.names)}"
                    )
            if missing := [name for name in self.names if name not in x]:
                raise ValueError(f"x: the inputs {missing} are missing")
            x = tuple(x[name] for name in self.names)
        elif not isinstance(x, tuple):
            x = tuple(x) if isinstance(x, list) and len(self.names) != 1 else (x,)
        if len(x) != len(self.names):
            raise ValueError(f"x: expected one array for each of the inputs {list(self.names)}, got {len(x)}")
        return tuple([numeric(f"input {name!r}", values) for name, values in zip(self.names, x)])

    def convert(self, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The arrays in the types that the graph computes in, if their values can mean what it expects."""
        return tuple([_converted(*parts) for parts in zip(self.specs, self._dtypes, self._rows, arrays)])

    def check_shapes(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Refuse shapes that differ from the declared ones on any axis but the first."""
        for spec, shape in zip(self.specs, shapes):
            if not fits(spec.shape[1:], shape[1:]) or len(shape) != len(spec.shape):
                expected = ("batch", *spec.shape[1:]) if spec.shape else ()
                raise ValueError(
                    f"input {spec.name!r}: expected shape {spell(expected)}, got {shape}.{_hint(spec, shape)}"
                )


def fits(declared: Sequence[Any], shape: Sequence[int]) -> bool:
    return len(declared) == len(shape) and all(
        not isinstance(want, int) or want == have for want, have in zip(declared, shape)
    )


def _hint(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    if fits(spec.shape[1:], shape):
        return " Add a batch axis with x[None]."
    if len(shape) == len(spec.shape) > 2:
        rest = range(2, len(shape))
        for perm, layout in (
            ((0, *rest, 1), "channels-last"),
            ((0, len(shape) - 1, *range(1, len(shape) - 1)), "channels-first"),
        ):
            if fits(spec.shape[1:], [shape[axis] for axis in perm[1:]]):
                return f" The model takes {layout} data; transpose with {perm}."
    return ""


def _converted(spec: TensorSpec, dtype: np.dtype, rows: int | None, array: np.ndarray) -> np.ndarray:
    if array.dtype == dtype and rows is None:
        return array
    place = f"input {spec.name!r}"
    if dtype.kind == "f" and array.dtype == np.uint8:
        raise ValueError(
            f"{place}: expected floats, got uint8. Scale it as the model was trained, such as x.astype('float32') / 255."
        )
    if dtype.kind != "f" and array.dtype.kind in "fV":
        raise ValueError(f"{place}: expected {np.dtype(spec.dtype)}, got {array.dtype}")
    if rows is not None and array.size and not 0 <= array.min() <= array.max() < rows:
        wrong = array[(array < 0) | (array >= rows)].flat[0]
        raise ValueError(f"{place}: expected ids from 0 to {rows - 1}, got {wrong}")
    return convert(array, dtype, place)


def _table_rows(graph: Graph, name: str) -> int | None:
    """The size of the smallest stored table that the input `name` indexes."""
    sizes, pending = [], [name]
    while pending:
        value = pending.pop()
        for node in graph.readers(value):
            if node.op == "Gather" and node.input(1) == value and node.input(0) in graph.variables:
                sizes.append(graph.tensors[node.input(0)].shape[node.attrs.get("axis", 0)])
            elif rearranges(node) and node.input(0) == value:
                pending.append(node.output(0))
    return min(sizes, default=None)
