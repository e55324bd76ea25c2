"""A graph that is one kernel program, called without XLA, whose dispatch takes longer than a small model does."""

import array
import ctypes
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from mstrain import kernels
from mstrain.graph import Graph, TensorType
from mstrain.graph.windows import Ints
from mstrain.kernels.runtime.process import runtime
from mstrain.kernels.runtime.program import BufferOffset
from mstrain.session.programs.executable import NEVER_PICKLED, shortage
from mstrain.session.programs.standalone import StandaloneProgram, left_to_xla

_ALIGNMENT = 64  # bytes: a cache line, which is also what XLA needs to read an array without a copy
_DATA_FIELD = object.__basicsize__  # where NumPy's C API has an array's address, right after the object's header


class _Signature(NamedTuple):
    """A program's buffers, in the order of their numbers."""

    updated: Mapping[str, TensorType]
    read: Mapping[str, TensorType]
    inputs: Mapping[str, TensorType]
    constants: list[np.ndarray]
    outputs: list[TensorType]


class DirectExecutable:
    """Like an `Executable`, but it gives NumPy arrays, and serves one call at a time.

    A variable that it updates becomes a NumPy array, which later calls overwrite. Each leaves a new view of that
    memory in its place, so a variable that is still the same object still has the same values.
    """

    def __init__(
        self, signature: _Signature, words: np.ndarray, scratch_bytes: int, routines: kernels.KernelSet
    ) -> None:
        # Of the constants and the words only the addresses are used, so this also keeps them alive.
        self._description = signature, words, scratch_bytes
        self.updated, self.read, self.inputs = map(tuple, signature[:3])
        self._types = [kind for side in signature[:3] for kind in side.values()]
        self._output_types = signature.outputs
        self.routines, self.scratch_bytes = routines, scratch_bytes
        self.result_bytes = sum(kind.nbytes for kind in self._output_types)
        addresses = [0] * len(self._types) + [*map(_address, signature.constants)] + [0] * len(signature.outputs)
        self._addresses = array.array("q", addresses)
        self._run = functools.partial(runtime().run, _address(words), self._addresses.buffer_info()[0])
        # The array that each address was taken from. Most never change.
        self._sources: list[Callable[[], Any]] = [_nothing] * len(self._types)

    @staticmethod
    def serves(graph: Graph) -> bool:
        """Whether kernels compute all of a graph."""
        is_computed = all(name in graph.producers and graph.types[name].size for name in graph.results)
        return kernels.enabled() and is_computed and not any(left_to_xla(graph))

    @classmethod
    def of(cls, graph: Graph) -> "DirectExecutable":
        """Compile `graph`."""
        program, routines = StandaloneProgram.of(graph), kernels.KernelSet()
        others = [name for name in program.kernels.operands if name not in graph.updates]
        read = [name for name in others if name in graph.variables]
        inputs = [name for name in others if name not in graph.tensors]
        constants = [name for name in others if name in graph.tensors and name not in graph.variables]
        buffers = (*graph.updates, *read, *inputs, *constants, *range(len(graph.outputs)))
        numbers = {buffer: BufferOffset(number) for number, buffer in enumerate(buffers)}
        places = {name: numbers[name] for name in program.kernels.operands}
        places |= {name: numbers[home] for name, home in program.homes.items()}
        compiled = routines.compile(launch.kernel for launch in program.kernels.launches)
        signature = _Signature(
            updated={name: graph.types[name] for name in graph.updates},
            read={name: graph.types[name] for name in read},
            inputs={name: graph.types[name] for name in inputs},
            constants=[np.ascontiguousarray(graph.tensors[name], graph.types[name].dtype) for name in constants],
            outputs=[graph.types[name] for name in graph.outputs],
        )
        words = program.kernels.encode(program.workspace, compiled, places)
        return cls(signature, words, program.workspace.nbytes, routines)

    def __call__(self, variables: dict[str, Any], given: dict[str, Any]) -> list[Any]:
        """Run on the inputs `given`, and replace the updated ones of `variables`.

        Raises:
            MemoryError: If the call needs more memory than the process can get.
        """
        try:
            values = self._bound(variables, given)
            outputs = [*itertools.starmap(np.empty, self._output_types)]
            for position, output in enumerate(outputs, -len(outputs)):
                self._addresses[position] = _address(output)
            if self.updated:
                # Before the call, so that no interrupt can come between a change and its new view.
                views = [*map(np.ndarray.view, values[: len(self.updated)])]
                variables.update(zip(self.updated, views))
                self._sources[: len(views)] = map(weakref.ref, views)
            self._run()
        except MemoryError:
            message = shortage(self.scratch_bytes + self.result_bytes, trains=bool(self.updated))
            raise MemoryError(f"{message} The model is unchanged.") from None
        return outputs

    def _bound(self, variables: dict[str, Any], given: dict[str, Any]) -> list[Any]:
        """Enter the addresses of the arguments, and return what must stay alive during the call."""
        values = [*map(variables.__getitem__, self.updated + self.read), *map(given.__getitem__, self.inputs)]
        are_new = map(operator.is_not, values, map(operator.call, self._sources))
        for position in itertools.compress(itertools.count(), are_new):
            value, (shape, dtype) = values[position], self._types[position]
            if type(value) is np.ndarray or not (isinstance(value, jax.Array) and value.dtype == dtype):
                value = np.asarray(value, dtype, order="C")
            if value.shape != shape:
                raise TypeError(f"a program for an array of shape {shape} got one of shape {value.shape}")
            if position < len(self.updated) and not (type(value) is np.ndarray and value.flags.writeable):
                copy = variables[self.updated[position]] = aligned_zeros(shape, dtype)
                copy[...] = value
                value = copy
            values[position], self._addresses[position] = value, _address(value)
            is_callers = type(value) is np.ndarray and position >= len(self.updated) + len(self.read)
            self._sources[position] = _nothing if is_callers else weakref.ref(value)  # which would forbid `resize`
        return values

    def __reduce__(self) -> NoReturn:
        raise TypeError(NEVER_PICKLED)

    def serialized(self) -> tuple[Any, ...]:
        """The arguments of `restored`, for the cache on disk."""
        return self._description, self.routines.object_code()

    @classmethod
    def restored(
        cls, description: tuple[_Signature, np.ndarray, int], object_code: dict[str, bytes]
    ) -> "DirectExecutable":
        return cls(*description, kernels.KernelSet(object_code))


def _address(values: np.ndarray | jax.Array) -> int:
    if isinstance(values, np.ndarray):  # `values.ctypes` takes five times as long
        return ctypes.c_int64.from_address(id(values) + _DATA_FIELD).value
    return values.block_until_ready().unsafe_buffer_pointer()


def aligned_zeros(shape: Ints, dtype: np.dtype) -> np.ndarray:
    memory = np.zeros(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -_address(memory) % _ALIGNMENT)


def _nothing() -> None:
    return None
