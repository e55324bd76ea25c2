"""A lowered graph, compiled, and run on the variables of a store."""

from typing import Any, Protocol

from mstrain.graph import RANDOM_KEY, TensorType
from mstrain.session.programs.compiler import compile_spec
from mstrain.session.programs.direct import aligned_zeros
from mstrain.session.programs.preparation import Preparation, QuantizedInputs
from mstrain.session.programs.spec import PREDICTING, ProgramSpec, random_key
from mstrain.session.store import Store


class Runnable(Protocol):
    """A program, or several that act as one."""

    @property
    def working_bytes(self) -> int:
        """The memory that a call takes, beside the variables and the batch."""

    def __call__(self, store: Store, inputs: dict[str, Any]) -> list[Any]: ...


class Program:
    """A compiled spec. The part that depends only on frozen variables runs once, and again when one is replaced."""

    def __init__(self, spec: ProgramSpec) -> None:
        ahead, ahead_key, self.main = compile_spec(spec)
        self.main.updated = tuple(spec.stored_as.get(name, name) for name in self.main.updated)
        self.main.read = tuple(spec.stored_as.get(name, name) for name in self.main.read)
        self._preparation = Preparation(ahead, ahead_key, spec.graph.variables) if ahead else None
        self._draws = RANDOM_KEY in self.main.inputs
        self._quantized = QuantizedInputs(self.main.inputs, spec.graph.variables)
        self._state_types = {name: TensorType.of(spec.graph.tensors[name]) for name in spec.graph.updates}

    def __call__(self, store: Store, inputs: dict[str, Any], state: dict[str, Any] | None = None) -> list[Any]:
        """Run on `inputs`, by name, and apply the updates to `store`, or to `state` if that holds what is updated."""
        with store.lock:
            if self._preparation:
                inputs = inputs | self._preparation.results(store)
            if self._quantized.parts:
                inputs = inputs | self._quantized.of(store.values)
            if self._draws and RANDOM_KEY not in inputs:
                inputs = inputs | {RANDOM_KEY: random_key(PREDICTING, store.draws)}
                store.draws += 1
            if state is None:
                return self.main(store.values, inputs)
            variables = store.values | state
            outputs = self.main(variables, inputs)
            state.update((name, variables[name]) for name in self.main.updated)
            return outputs

    def zero_state(self) -> dict[str, Any]:
        """Zeros for the variables that it updates, as a `state`."""
        return {name: aligned_zeros(*kind) for name, kind in self._state_types.items()}

    @property
    def working_bytes(self) -> int:
        parts = [self.main, self._preparation.executable] if self._preparation else [self.main]
        return sum(part.result_bytes for part in parts) + max(part.scratch_bytes for part in parts)

    def release(self) -> None:
        """Free what was computed ahead of time."""
        if self._preparation:
            self._preparation.release()
