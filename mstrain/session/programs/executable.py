"""A specialised graph as one XLA computation, which can be kept for a later process."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import serialize_executable

from mstrain import kernels
from mstrain.graph import Graph
from mstrain.ops import run
from mstrain.session.interrupts import Deferred

_FEATURE_LIST = re.compile(rb"\+64bit(?:,[+-][\w.-]+){20,}")


def _without_false_alarm(serialized: bytes) -> bytes:
    """Strike AVX-512 off the features that the loader checks; the cache's key covers the CPU.

    With it, jaxlib 0.10 takes two tuning flags for missing instructions and logs errors that warn of a crash
    (https://github.com/openxla/xla/issues/44565). The code itself stays as it was compiled.
    """
    return _FEATURE_LIST.sub(lambda found: re.sub(rb"\+(?=avx512|prefer-no-)", b"-", found[0]), serialized)


@dataclass
class Executable:
    """Compiled code, and the names of what it takes and gives. Variables that it updates are donated.

    Attributes:
        inputs: The graph's inputs that it reads.
        updated: The variables that it replaces.
        read: The other variables that it reads.
        routines: The CPU kernels that it calls, which stay loaded as long as it does.
    """

    inputs: tuple[str, ...]
    updated: tuple[str, ...]
    read: tuple[str, ...]
    outputs: tuple[str, ...]
    compiled: Any
    routines: kernels.KernelSet

    @classmethod
    def of(cls, graph: Graph) -> "Executable":
        """Compile `graph`."""
        needed = graph.ancestors(graph.results)
        inputs, updated = tuple(name for name in graph.input_names if name in needed), tuple(graph.updates)
        names = updated, tuple(sorted(graph.variables.difference(updated))), inputs

        def step(*arguments: list[Any]) -> tuple[list[Any], list[Any]]:
            values = run(graph, {name: value for side in zip(names, arguments) for name, value in zip(*side)})
            return [values[graph.updates[name]] for name in updated], [values[name] for name in graph.outputs]

        def types(side: Sequence[str]) -> list[Any]:
            examples = [
                graph.tensors[name] if name in graph.tensors else jax.ShapeDtypeStruct(*graph.types[name])
                for name in side
            ]
            return jax.tree.map(lambda example: jax.ShapeDtypeStruct(example.shape, example.dtype), examples)

        with kernels.recording() as routines:
            function = jax.jit(kernels.merge_calls(step) if kernels.enabled() else step, donate_argnums=0)
            compiled = function.lower(*map(types, names)).compile()
        return cls(inputs, updated, names[1], graph.outputs, compiled, routines)

    @property
    def scratch_bytes(self) -> int:
        """The memory that a call takes beside its arguments and results."""
        return self.compiled.memory_analysis().temp_size_in_bytes + self.routines.workspace_bytes

    def __call__(self, variables: dict[str, Any], given: dict[str, Any]) -> list[Any]:
        arguments = [variables[name] for name in self.updated], [variables[name] for name in self.read]
        inputs = [given[name] for name in self.inputs]
        # Between the call and the update, the variables' old buffers are gone and their new ones are held by nothing.
        with Deferred():
            updated, outputs = self.compiled(*arguments, inputs)
            variables.update(zip(self.updated, updated))
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        code, *trees = serialize_executable.serialize(self.compiled)
        compiled = _without_false_alarm(code), *trees
        names = self.inputs, self.updated, self.read, self.outputs
        return _restored, (names, compiled, self.routines.object_code(), self.routines.workspace_bytes)


def _restored(
    names: tuple[Any, Any, Any, Any], compiled: tuple[Any, Any, Any], object_code: dict[str, bytes], workspace: int
) -> Executable:
    routines = kernels.load_kernels(object_code)
    routines.workspace_bytes = workspace
    return Executable(
        *names, serialize_executable.deserialize_and_load(*compiled, execution_devices=jax.devices()[:1]), routines
    )
