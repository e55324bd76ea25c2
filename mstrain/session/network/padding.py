"""Padding examples of different lengths for a model, and finding each example's part of the outputs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from mstrain import checks
from mstrain.data.ragged import Ragged, differs_in_length, is_list, outline, parts, within
from mstrain.graph import Graph, TensorSpec, TensorType, narrow_dtype
from mstrain.graph.symbolic import Dim, SymbolicSize, value_at
from mstrain.graph.windows import Ints
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.padding import PaddingCode, padding_codes
from mstrain.session.network.inputs import Inputs

_REMEMBERED_LENGTHS = 2**16


@dataclass(frozen=True)
class Extent:
    """How much of a padded output each example fills.

    Attributes:
        shape: The output's shape.
        batch_axis: Where it has the examples.
        sizes: (examples, rank) sizes: the shape that the output has for each example as a batch of its own.
        axes: The axes on which examples may differ.
    """

    shape: Ints
    batch_axis: int
    sizes: np.ndarray
    axes: Ints

    def mask(self) -> np.ndarray:
        """Floats of the output's rank: 1 at real positions and 0 at padding. Axes that never differ have size 1."""
        others = [axis for axis in range(len(self.shape)) if axis != self.batch_axis]
        flags = within(self.sizes[:, others], tuple(self.shape[axis] if axis in self.axes else 1 for axis in others))
        return np.moveaxis(flags, 0, self.batch_axis).astype(np.float32, order="C")

    def example(self, output: np.ndarray, index: int) -> np.ndarray:
        """One example's part of `output`, as a batch of one."""
        place = [slice(size) for size in self.sizes[index]]
        place[self.batch_axis] = slice(index, index + 1)
        return output[tuple(place)]

    def examples(self, output: np.ndarray) -> list[np.ndarray]:
        """Copies of all examples' parts, without the batch axis."""
        return [self.example(output, index).squeeze(self.batch_axis).copy() for index in range(len(self.sizes))]


class PaddedInputs(NamedTuple):
    """A batch's inputs, and for each output its `Extent`, or None if it has no examples."""

    arrays: tuple[np.ndarray, ...]
    extents: list[Extent | None]


def has_lists(x: Any) -> bool:
    """A quick first test of whether `x` may need padding."""
    if type(x) is np.ndarray and not x.dtype.hasobject:
        return False
    for part in x if isinstance(x, tuple) else parts(x):
        if type(part) is np.ndarray and not part.dtype.hasobject:
            continue
        if isinstance(part, Ragged) or is_list(part):
            return True
    return False


class _Planner(Protocol):
    """What a `Padder` needs of its `Network`."""

    graph: Graph
    inputs: Inputs

    @property
    def any_batch(self) -> Graph | None: ...

    @property
    def batch_axes(self) -> Sequence[int | None]: ...

    def at(self, shapes: tuple[Ints, ...]) -> tuple[Graph, tuple[TensorType, ...]]: ...


class Padder:
    """What one graph needs for padded batches. Nothing is analysed before the first list arrives."""

    def __init__(self, network: _Planner) -> None:
        self._network, self._specs = network, network.graph.inputs

    @cached_property
    def _context(self) -> GraphContext:
        return GraphContext(self._network.any_batch or self._network.graph)

    @cached_property
    def _codes(self) -> dict[str, PaddingCode]:
        inputs = self._network.inputs
        return padding_codes(self._context, [name for name, ids in zip(inputs.names, inputs.hold_ids) if ids])

    @cached_property
    def data_inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs that are no masks."""
        if len(self._specs) == 1:
            return self._specs
        return tuple(spec for spec in self._specs if spec.name not in self._codes or self._codes[spec.name].holds_data)

    @property
    def has_masks(self) -> bool:
        return len(self.data_inputs) < len(self._specs)

    def takes(self, x: Any) -> bool:
        """Whether the lists in `x` need padding, or a mask."""
        given = self._by_input(x)
        if isinstance(given, Mapping):
            given = tuple(given.values())
        lacks_masks = len(given) < len(self._specs) and len(given) >= len(self.data_inputs)
        return lacks_masks or any(map(differs_in_length, given))

    def _by_input(self, x: Any) -> tuple[Any, ...] | Mapping[str, Any]:
        if isinstance(x, tuple | Mapping):
            return x
        # A list holds either the inputs, or the examples of the one input that is no mask.
        if isinstance(x, list) and x and len(self._specs) > 1 and len(outline(x[0])) >= len(self._specs[0].shape):
            return tuple(x)
        return (x,)

    def arrange(self, x: Any) -> tuple[Any, ...]:
        """For each input, a `Ragged` or an array. Masks that `x` leaves out are made."""
        given = self._by_input(x)
        if not isinstance(given, Mapping) and len(given) == len(self.data_inputs):
            given = {spec.name: values for spec, values in zip(self.data_inputs, given)}
        masks = [spec for spec in self._specs if spec not in self.data_inputs]
        absent = [spec for spec in masks if isinstance(given, Mapping) and spec.name not in given]
        if absent:
            given = {**given, **{spec.name: None for spec in absent}}  # type: ignore[dict-item]
        ordered = zip(self._specs, self._network.inputs.in_order(given))
        arranged = {spec.name: self._checked(spec, values) for spec, values in ordered if spec not in absent}
        lengths = self._lengths(arranged)
        arranged |= {spec.name: self._mask(spec, lengths) for spec in absent}
        return tuple(arranged[spec.name] for spec in self._specs)

    def _checked(self, spec: TensorSpec, values: Any) -> Any:
        place = f"input {spec.name!r}"
        if not isinstance(values, Ragged):
            if not (is_list(values) and len(outline(values)) > 1):
                return checks.numeric(place, values)
            values = Ragged.of(place, values)
        wrong = np.full(len(values), values.ndim != len(spec.shape))
        for sizes, declared in zip(values.shapes.T, spec.shape[1:]):
            wrong |= sizes != declared if isinstance(declared, int) else sizes == 0
        if wrong.any():
            index, is_fixed = wrong.argmax(), all(isinstance(size, int) for size in spec.shape[1:])
            advice = " Rows may differ in length only on an axis that the model leaves dynamic." if is_fixed else ""
            raise ValueError(
                f"{place}: expected examples of shape {checks.shape_text(spec.shape[1:])}, "
                f"got {values.examples[index].shape} in example {index + 1}.{advice}"
            )
        code = self._codes.get(spec.name)
        return replace(values, fill=code.padded) if code and code.padded != values.fill else values

    def _lengths(self, arranged: Mapping[str, Any]) -> dict[Dim, tuple[np.ndarray, int]]:
        """By dynamic dimension of the lists: each example's size, and the padded one."""
        found: dict[Dim, tuple[np.ndarray, int]] = {}
        owners: dict[Dim, str] = {}
        for name, values in arranged.items():
            if not isinstance(values, Ragged):
                continue
            for dim, sizes, padded in zip(self._dims[name][1:], values.shapes.T, values.padded_shape):
                if isinstance(dim, int):
                    continue
                first = found.setdefault(dim, (sizes, padded))[0]
                owner = owners.setdefault(dim, name)
                if len(first) != len(sizes):
                    raise ValueError(
                        f"input {name!r}: expected {len(first)} examples, as in {owner!r}, got {len(sizes)}"
                    )
                if (differs := first != sizes).any():
                    index = differs.argmax()
                    raise ValueError(
                        f"input {name!r}: expected the length of {owner!r}, "
                        f"got {sizes[index]} for {first[index]} in example {index + 1}"
                    )
        return found

    @cached_property
    def _dims(self) -> dict[str, Any]:
        """The symbolic shapes of the inputs and outputs. An output's is None if even its rank is not known."""
        graph = self._context.graph
        return {name: self._context.sizes[name].dims for name in (*graph.input_names, *graph.outputs)}

    def _mask(self, spec: TensorSpec, lengths: Mapping[Dim, tuple[np.ndarray, int]]) -> Any:
        code, dims = self._codes[spec.name], self._dims[spec.name][1:]
        dynamic = [dim for dim in dims if not isinstance(dim, int)]
        # A file may give the lengths of ids and mask different names.
        candidates = [lengths[dim] for dim in dynamic if dim in lengths] or list(lengths.values())
        is_clear = candidates and all(np.array_equal(sizes, candidates[0][0]) for sizes, _ in candidates)
        if not is_clear or len(dynamic) != (not code.counts):
            raise _unclear_lengths(spec)
        sizes, padded = candidates[0]
        if code.counts:
            return sizes.astype(spec.dtype)
        full = np.full([dim if isinstance(dim, int) else padded for dim in dims], code.real, spec.dtype)
        axis = dims.index(dynamic[0])
        shapes = np.where(np.arange(len(dims)) == axis, sizes[:, None], full.shape)
        examples = np.fromiter((full[(*[slice(None)] * axis, slice(size))] for size in sizes), object, len(sizes))
        return Ragged(examples, shapes, full.shape, full.dtype, code.padded)

    def completed(self, arrays: Mapping[str, Any], sizes: Mapping[str, Any]) -> dict[str, Any]:
        """Inputs that are padded with zeros already, with the model's own padding and the masks that they lack.

        Args:
            arrays: By input, in NumPy or JAX.
            sizes: For those that are padded, the (examples, rank) sizes of their examples.
        """
        inputs = dict(arrays)
        lengths: dict[Dim, tuple[Any, int]] = {}
        for name, own in sizes.items():
            array, dims, code = arrays[name], self._dims[name], self._codes.get(name)
            dynamic = [axis for axis, dim in enumerate(dims) if axis and not isinstance(dim, int)]
            for axis in dynamic or [1 + int(np.argmax(array.shape[1:]))]:
                lengths.setdefault(dims[axis], (own[:, axis - 1], array.shape[axis]))
                if code and code.padded:
                    inputs[name] = _filled(own[:, axis - 1], array.shape, axis, inputs[name], code.padded, array.dtype)
        for spec in self._specs:
            if lengths and spec.name not in inputs and spec not in self.data_inputs:
                inputs[spec.name] = self._padded_mask(spec, lengths)
        return inputs

    def _padded_mask(self, spec: TensorSpec, lengths: Mapping[Dim, tuple[Any, int]]) -> Any:
        code, dims, dtype = self._codes[spec.name], self._dims[spec.name][1:], narrow_dtype(spec.dtype)
        candidates = [lengths[dim] for dim in dims if dim in lengths] or list(lengths.values())
        sizes, padded = candidates[0]
        axes = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
        axes = axes or [axis for axis, dim in enumerate(dims) if dim == padded]
        if len(candidates) > 1 or len(axes) != (not code.counts):
            raise _unclear_lengths(spec)
        if code.counts:
            return sizes.astype(dtype)
        shape = (len(sizes), *(dim if isinstance(dim, int) else padded for dim in dims))
        return _filled(sizes, shape, axes[0] + 1, code.real, code.padded, dtype)

    def extent_like(self, name: str, kind: TensorType, values: Ragged) -> Extent | None:
        """The `Extent` of the output `name`, if `values` have a position for each one on its dynamic axes."""
        dims = self._dims[name] or (None,) * kind.ndim
        axes = tuple(axis for axis, dim in enumerate(dims) if axis and not isinstance(dim, int))
        if not axes or kind.shape[0] != len(values):
            return None
        sizes = np.tile((1, *kind.shape[1:]), (len(values), 1))
        unused = list(range(len(values.padded_shape)))
        for axis in axes:
            alike = [own for own in unused if values.padded_shape[own] == kind.shape[axis]]
            if not alike:
                return None
            # Channels that are as many as the positions are never padded.
            is_padded = (values.shapes[:, alike] < kind.shape[axis]).any(0)
            sizes[:, axis] = values.shapes[:, unused.pop(unused.index(alike[is_padded.argmax()]))]
        return Extent(kind.shape, 0, sizes, axes)

    def pad(self, x: Any) -> PaddedInputs:
        """One batch, padded to the shapes of its `Ragged`s, or else to its longest examples."""
        arranged = self.arrange(x)
        arrays, network = tuple([np.asarray(values) for values in arranged]), self._network
        axes = network.inputs.example_axes(lambda: network.any_batch)
        count = next(len(values) for values, axis in zip(arranged, axes) if axis == 0)
        by_input = [_own_shapes(values, axis, count) for values, axis in zip(arranged, axes)]
        by_example = [self._output_shapes(shapes) for shapes in zip(*by_input)]
        outputs = network.at(tuple([array.shape for array in arrays]))[1]
        extents = map(self._extent, network.graph.outputs, outputs, network.batch_axes, zip(*by_example))
        return PaddedInputs(arrays, list(extents))

    def _extent(self, name: str, kind: TensorType, batch_axis: int | None, own: Sequence[Ints]) -> Extent | None:
        if batch_axis is None or kind.shape[batch_axis : batch_axis + 1] != (len(own),):
            return None
        dims = self._dims[name] or (None,) * kind.ndim
        axes = tuple(axis for axis, dim in enumerate(dims) if axis != batch_axis and not isinstance(dim, int))
        return Extent(kind.shape, batch_axis, np.array(own), axes)

    @cached_property
    def _output_shapes(self) -> Any:
        return functools.lru_cache(_REMEMBERED_LENGTHS)(self._infer_output_shapes)

    def _infer_output_shapes(self, shapes: tuple[Ints, ...]) -> list[tuple[Any, ...]]:
        """For one example. Where no formula gives a size, the graph is followed at these shapes, which takes longer."""
        graph = self._network.graph
        pairs = (pair for name, shape in zip(graph.input_names, shapes) for pair in zip(self._dims[name], shape))
        sizes = {str(dim): size for dim, size in pairs if isinstance(dim, SymbolicSize)}
        if all(self._dims[name] is not None for name in graph.outputs):
            found = [tuple(value_at(dim, sizes) for dim in self._dims[name]) for name in graph.outputs]
            for name, shape in zip(graph.outputs, found):
                if any(size is not None and size < 1 for size in shape):
                    raise ValueError(f"x: an example is too short for the model, so the output {name!r} would be empty")
            if not any(None in shape for shape in found):
                return found
        return [kind.shape for kind in self._network.at(shapes)[1]]


def _unclear_lengths(mask: TensorSpec) -> ValueError:
    return ValueError(f"x: it is not clear which lengths the mask {mask.name!r} is for. Give it with the others.")


def _filled(sizes: Any, shape: Ints, axis: int, real: Any, padded: float, dtype: np.dtype) -> Any:
    """An array that is `real` up to each example's size on `axis`, and `padded` from there on."""
    xp = sizes.__array_namespace__()
    positions = np.indices(shape, np.int32, sparse=True)[axis]
    is_real = sizes.reshape(-1, *(1,) * (len(shape) - 1)) > positions
    return xp.broadcast_to(xp.where(is_real, xp.asarray(real, dtype), xp.asarray(padded, dtype)), shape)


def masks_of(extents: Sequence[Extent | None], count: int) -> tuple[np.ndarray, ...]:
    """Each output's `Extent.mask`, or a vector for one that has no padding."""
    return tuple([extent.mask() if extent and extent.axes else np.ones(count, np.float32) for extent in extents])


def _own_shapes(values: Any, axis: int | None, count: int) -> Sequence[Ints]:
    """An input's shape for each example as a batch of its own."""
    if isinstance(values, Ragged):
        return [(1, *example.shape) for example in values.examples]
    return [tuple(1 if position == axis else size for position, size in enumerate(values.shape))] * count
