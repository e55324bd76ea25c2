"""Checking and converting the arrays that users give for a model's inputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain import checks
from mstrain.graph import Graph, Node, TensorSpec, fits, narrow_dtype
from mstrain.graph.enums import Layout
from mstrain.graph.tensors import convert
from mstrain.graph.windows import image_perm, inverse
from mstrain.ops import OPS
from mstrain.ops.evaluate import apply, blamed_on, resolved
from mstrain.passes.quantization.grids import Grid
from mstrain.passes.quantization.interface import QuantizedSpec
from mstrain.passes.rebatch import BATCH

_SHORTEST_SIGNAL = 64
"""An example with this many integers may be sound or an image; with fewer, it is a row of counts."""

_Pick = tuple[Node, list[Any]]


def one_or_tuple(parts: Sequence[Any]) -> Any:
    """Outputs or labels as users see them: one alone, and several as a tuple."""
    return parts[0] if len(parts) == 1 else tuple(parts)


def batch_axes(graph: Graph) -> tuple[int | None, ...]:
    """The axis on which each input of a rebatched graph has the examples, or None if they share it."""
    return tuple(spec.shape.index(BATCH) if BATCH in spec.shape else None for spec in graph.inputs)


class Lookup(NamedTuple):
    """A table's count of rows, and the nodes that pick its ids from an input, each with its other operands."""

    rows: int
    picks: tuple[_Pick, ...]

    def picked(self, values: Any) -> Any:
        """The ids among an input's values, which may be traced."""
        for node, constants in self.picks:
            with blamed_on(node):
                values = apply(node, [values, *constants])[0]
        return values

    def check(self, place: str, values: np.ndarray) -> None:
        ids = np.asarray(self.picked(values))
        if ids.size and not 0 <= ids.min() <= ids.max() < self.rows:
            wrong = ids[~((ids >= 0) & (ids < self.rows))].flat[0]
            raise ValueError(f"{place}: expected ids from 0 to {self.rows - 1}, got {wrong}")


class Inputs:
    """The inputs of one graph, and the ids that its tables have rows for. Those with `grids` also take levels."""

    def __init__(self, graph: Graph, grids: Mapping[str, Grid] = {}) -> None:
        self.specs = tuple(QuantizedSpec.of(x, grids[x.name]) if x.name in grids else x for x in graph.inputs)
        self.names = graph.input_names
        self._dtypes = [narrow_dtype(spec.dtype) for spec in self.specs]
        self.in_float64 = [position for position, spec in enumerate(self.specs) if spec.dtype == np.float64]
        self.lookups = [list(_lookups(graph, name)) for name in self.names]
        self.hold_ids = [bool(lookups) for lookups in self.lookups]
        self._is_recurrent = any(OPS[node.op].recurrent for node in graph.nodes)
        is_plain = len(self.specs) == 1 and not grids
        self._plain_dtype = self._dtypes[0] if is_plain else None

    def is_plain(self, x: Any) -> bool:
        """Whether `x` is an array in the type of the only input. Small models take less time than looking further."""
        return type(x) is np.ndarray and x.dtype is self._plain_dtype

    def example_axes(self, any_batch: Callable[[], Graph | None]) -> tuple[int | None, ...]:
        """The axis on which each input has the examples, or None if they share it.

        Args:
            any_batch: Gives the rebatched graph. That takes time, so it is called only where axis 0 is in doubt.
        """
        leading = [spec.shape[0] if spec.shape else 0 for spec in self.specs]
        is_alike = len(set(leading)) == 1 or not any(isinstance(size, int) for size in leading)
        if is_alike and not self._is_recurrent:
            return (0,) * len(self.specs)
        if graph := any_batch():
            return batch_axes(graph)
        # Without a proof, the name of a dynamic axis still tells where the examples are.
        name = next((size for size in leading if isinstance(size, str)), "")
        axes = [spec.shape.index(name) if name in spec.shape else 0 for spec in self.specs]
        return tuple(axis if spec.shape else None for axis, spec in zip(axes, self.specs))

    def table_rows(self, name: str) -> int | None:
        """How many ids the input may choose from, if it holds ids."""
        return min((lookup.rows for lookup in self.lookups[self.names.index(name)]), default=None)

    def arrange(self, x: Any) -> tuple[np.ndarray, ...]:
        """One array for each input, from an array, a sequence in input order or a dict by name."""
        if self.is_plain(x):
            return (x,)
        return tuple([checks.numeric(f"input {name!r}", values) for name, values in zip(self.names, self.in_order(x))])

    def in_order(self, x: Any) -> tuple[Any, ...]:
        """Like `arrange`, but the values stay as they are."""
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
        return x

    def convert(self, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The arrays in the types that the graph computes in, if their values can mean what it expects."""
        return tuple(map(_converted, self.specs, self._dtypes, self.lookups, arrays))

    def check_ids(self, name: str, place: str, ids: np.ndarray) -> None:
        """Refuse ids for the input `name` that a table has no row for."""
        for lookup in self.lookups[self.names.index(name)]:
            lookup.check(place, ids)

    def check_shapes(self, shapes: Sequence[tuple[int, ...]], axes: Sequence[int | None] | None = None) -> None:
        """Refuse shapes that differ from the declared ones on any axis but that of the examples, by default the first."""
        for spec, shape, axis in zip(self.specs, shapes, axes or [0] * len(self.specs)):
            expected = tuple("batch" if position == axis else size for position, size in enumerate(spec.shape))
            if not fits(expected, shape):
                raise ValueError(
                    f"input {spec.name!r}: expected shape {checks.shape_text(expected)}, got {shape}.{_hint(spec, shape)}"
                )


def _hint(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    if fits(spec.shape[1:], shape):
        return " Add a batch axis with x[None]."
    if len(shape) == len(spec.shape) > 2:
        to_last = image_perm(len(shape), Layout.CHANNELS_FIRST, Layout.CHANNELS_LAST)
        for perm, layout in ((to_last, "channels-last"), (inverse(to_last), "channels-first")):
            if fits(spec.shape[1:], [shape[axis] for axis in perm[1:]]):
                return f" The model takes {layout} data; transpose with {perm}."
    return ""


def _converted(spec: TensorSpec, dtype: np.dtype, lookups: Sequence[Lookup], array: np.ndarray) -> np.ndarray:
    if isinstance(spec, QuantizedSpec) and array.dtype.kind == "f":
        spec.warn_of_wrong_scale(f"input {spec.name!r}", array)
    if array.dtype == dtype and not lookups:
        return array
    place = f"input {spec.name!r}"
    if isinstance(spec, QuantizedSpec):
        array = spec.taken(place, array)
    if dtype.kind == "f" and array.dtype == np.uint8:
        raise ValueError(
            f"{place}: expected floats, got uint8. Scale it as the model was trained, such as x.astype('float32') / 255."
        )
    if dtype.kind == "f" and not lookups and _is_integer_signal(array):
        raise ValueError(
            f"{place}: expected floats, got {array.dtype.name}, as unscaled sound or pixels would be. Scale it as the model "
            "was trained, such as x / 32768 for 16-bit sound. To keep the values, pass x.astype('float32')."
        )
    if dtype.kind != "f" and array.dtype.kind in "fV":
        raise ValueError(f"{place}: expected {np.dtype(spec.dtype)}, got {array.dtype}")
    # An array of another shape is refused for that.
    for lookup in lookups if fits(spec.shape[1:], array.shape[1:]) else ():
        lookup.check(place, array)
    return convert(array, dtype, place)


def _is_integer_signal(array: np.ndarray) -> bool:
    """Whether `array` could be PCM samples or deep pixels, which a float input takes only when scaled."""
    size = math.prod(array.shape[1:] or array.shape)
    if array.dtype.kind not in "iu" or size < _SHORTEST_SIGNAL or not array.size:
        return False
    if array.dtype.itemsize == 2:
        return True
    # Other types also hold masks and counts, which lack large values of both signs.
    swing = 1 if array.dtype.itemsize == 1 else 127
    return bool(array.min() < -swing and array.max() > swing)


def _lookups(graph: Graph, name: str) -> Iterator[Lookup]:
    """Where the input `name`, or fixed columns of it, index a stored table."""
    pending: list[tuple[str, tuple[_Pick, ...], bool]] = [(name, (), False)]
    while pending:
        value, picks, reshaped = pending.pop()
        for node in graph.readers(value):
            if node.op == "Gather" and node.input(1) == value and node.input(0) in graph.variables:
                with blamed_on(node):
                    rows = graph.tensors[node.input(0)].shape[node.attrs.get("axis", 0)]
                yield Lookup(rows, picks)
            elif OPS[node.op].rearranges and node.input(0) == value and node.attrs.get("dtype") != np.dtype(bool):
                pending.append((node.output(0), picks, reshaped or not OPS[node.op].keeps_elements))
            elif node.op == "Concat":
                pending.append((node.output(0), picks, True))
            elif node.op in ("Gather", "Slice") and node.input(0) == value and not reshaped:
                constants = {other: graph.constant(other) for other in node.reads[1:]}
                if all(constant is not None for constant in constants.values()):
                    with blamed_on(node):
                        pick = resolved(node, constants), [constants.get(other) for other in node.inputs[1:]]
                    pending.append((node.output(0), (*picks, pick), False))
