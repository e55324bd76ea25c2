"""A model's graph together with its weights."""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.errors import ModelError, refuse
from mstrain.formats.cutting import shaped_by_data
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Graph, Stored, TensorSpec, TensorType, fits
from mstrain.graph.tensors import convert
from mstrain.graph.windows import Ints
from mstrain.passes.analysis.roles import Role, TensorRole, find_roles, size_sources, with_role
from mstrain.passes.analysis.sizes import typed_example
from mstrain.passes.branches import Choices, Decide, branches_on_inputs, take_branches
from mstrain.passes.lora import ADAPTER_SUFFIXES
from mstrain.passes.quantization.grids import Grid
from mstrain.passes.quantization.interface import QuantizedSpec
from mstrain.passes.rebatch import rebatch
from mstrain.passes.specialize import example_shapes
from mstrain.session.lru_cache import LruCache
from mstrain.session.network.conditions import Conditions
from mstrain.session.network.inputs import Inputs
from mstrain.session.network.interface import in_real_values, output_grids
from mstrain.session.network.masters import initial_rounding, ranges_for_head, unset_ranges, with_masters
from mstrain.session.network.padding import Padder, has_lists
from mstrain.session.network.shape_hint import ShapeHint
from mstrain.session.optimizers.stored import StoredOptimizer
from mstrain.session.programs.program import Program
from mstrain.session.programs.spec import Goal, ProgramSpec
from mstrain.session.store import Store, copied, filter_perms

Shapes = tuple[Ints, ...]


class Network:
    """Owns the variables, and predicts.

    Attributes:
        file: The model as read, with stand-ins where the store has the values, and the role of every float tensor.
            It has floats in place of its `integer_ends`.
        weights: The stored tensors that can train.
        statistics: BatchNorm's running statistics, and the ranges of quantised values that are variables.
        head: What trains by default, if not every weight.
        adaptation: The `Adaptation` whose adapters are in the graph, or None.
        rounding: What the graphs that run have in addition, once quantised weights or ranges can change.
    """

    def __init__(self, file: ModelFile, head: Collection[str] = ()) -> None:
        file, self.integer_ends = in_real_values(file)
        self.rounding = initial_rounding(file, self.integer_ends.outputs, head)
        stored = file.training and StoredOptimizer(file.training)
        optimized = set(stored.nodes if stored else ())
        stated = {**file.roles, **dict.fromkeys(optimized, TensorRole(Role.WEIGHT))}
        roles = find_roles(file.graph, stated, file.origins)
        self.weights = with_role(roles, Role.WEIGHT, Role.FROZEN)
        self.statistics = with_role(roles, Role.STATISTIC)
        self.head = frozenset(head)
        self.adaptation: Any = None
        self.shape_hint = ShapeHint()
        self.store = Store(filter_perms(file.graph, self.weights))
        for name in (*self.weights, *self.statistics):
            self.store.write({name: file.graph.tensors[name]})
        if stored:
            step, owners = stored.training.step, stored.owners
            for name in sorted(step.variables.difference(self.store.values), key=owners.__contains__):
                self.store.add_slot(name, np.asarray(step.tensors[name]), owners.get(name, ""))
        self.use(dataclasses.replace(file, roles=roles))
        self._check_runs()

    def use(self, file: ModelFile) -> None:
        """Take on a changed graph, or changed kinds of variables, and forget what was compiled."""
        training = file.training and dataclasses.replace(
            file.training, step=self._own(file.training.step), loss=self._own(file.training.loss)
        )
        self.file = dataclasses.replace(file, graph=self._own(file.graph), training=training)
        self.graph = self.file.graph
        self.inputs = Inputs(self.graph, self.integer_ends.inputs)
        self._plans: LruCache[tuple[Graph, tuple[TensorType, ...]]] = LruCache()
        self._programs: LruCache[Program] = LruCache()
        self._conditions = Conditions(self.store) if branches_on_inputs(self.graph) else None
        for cached in ("_rebatched", "padder"):
            self.__dict__.pop(cached, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "padder"}

    @cached_property
    def padder(self) -> Padder:
        # Without a cycle, the weights are freed as soon as the model is dropped.
        return Padder(weakref.proxy(self))

    def needs_padding(self, x: Any) -> bool:
        """Whether `x` has lists of examples that differ in length, or that lack their mask."""
        return has_lists(x) and self.padder.takes(x)

    def _own(self, graph: Graph) -> Graph:
        # Constants may be views of a mapped file, which would otherwise stay in memory and could change under us.
        graph = self.store.describe(graph)
        constants = {name: copied(tensor) for name, tensor in graph.tensors.items() if name not in graph.variables}
        return graph.replace(tensors={**graph.tensors, **constants})

    def _check_runs(self) -> None:
        graph = self.graph
        refuse("the model cannot run", (reason for _, reason in shaped_by_data(graph)))
        # With other dynamic axes than the batch, no shape is sure to be valid.
        if all(isinstance(size, int) for spec in graph.inputs for size in spec.shape[1:]):
            self.at(tuple(example_shapes(graph)))

    @cached_property
    def _rebatched(self) -> tuple[Graph, Sequence[int | None]] | str:
        try:
            return rebatch(self.graph)
        except ModelError as error:
            return str(error)

    @property
    def batch_axes(self) -> Sequence[int | None]:
        """The axis on which each output has the examples, if it has them."""
        return [0] * len(self.graph.outputs) if isinstance(self._rebatched, str) else self._rebatched[1]

    @property
    def any_batch(self) -> Graph | None:
        """The graph for any batch size, if its examples are proven independent."""
        return None if isinstance(self._rebatched, str) else self._rebatched[0]

    @property
    def why_one_batch_size(self) -> str:
        """Why the examples are not proven independent, or "" if they are."""
        return self._rebatched if isinstance(self._rebatched, str) else ""

    @property
    def batched_inputs(self) -> list[bool]:
        """Whether each input is proven to have a row for each example."""
        if not (graph := self.any_batch):
            return [False] * len(self.graph.inputs)
        return [spec.shape[:1] == graph.inputs[0].shape[:1] for spec in graph.inputs]

    def choices(self, arrays: Sequence[np.ndarray]) -> Choices:
        """The branches that these converted inputs take. It is empty for most models."""
        if not self._conditions:
            return ()
        shapes = tuple([array.shape for array in arrays])
        inputs = dict(zip(self.inputs.names, arrays))
        return self._conditions.answer(inputs, lambda decide: self._choose(shapes, decide))

    def at(self, shapes: Shapes, choices: Choices = ()) -> tuple[Graph, tuple[TensorType, ...]]:
        """The graph to run for inputs of these shapes which take these branches, and the types of its outputs.

        Without `choices`, the graph keeps its branches, and the types are those of a path through it that suits the shapes.
        """

        def plan() -> tuple[Graph, tuple[TensorType, ...]]:
            graph, typed = self._choose(shapes, lambda condition: dict(choices).get(condition.outputs[0]))
            outputs = tuple(typed.types[name] for name in typed.outputs)
            return self.rounding.applied(typed if choices else graph), outputs

        return self._plans.get((shapes, choices), plan)

    def _choose(self, shapes: Shapes, decide: Decide) -> tuple[Graph, Graph]:
        """The graph for these shapes: as it is, and specialised."""

        def with_types(graph: Graph) -> tuple[Graph, Graph]:
            return graph, take_branches(graph, shapes, decide)

        declared = [spec.shape for spec in self.graph.inputs]
        self._check_size_limits(shapes)
        if not all(map(fits, declared, shapes)):
            self.inputs.check_shapes(shapes, self.inputs.example_axes(lambda: self.any_batch))
        if declared == list(shapes):
            return with_types(self.graph)
        self.require_one_count(shapes)
        if all(map(fits, declared, shapes)):
            # A file may declare a dynamic batch and still have one size built in.
            try:
                graph, typed = with_types(self.graph)
                if all(typed.types[name].shape[:1] == shapes[0][:1] for name in graph.outputs) or not self.any_batch:
                    return graph, typed
            except ModelError:
                if not self.any_batch:
                    raise
        if not self.any_batch:
            expected, got = (", ".join(map(checks.shape_text, side)) for side in (declared, shapes))
            raise ValueError(
                f"x: expected shapes {expected}, got {got}. The model takes no other batch size: {self._rebatched}"
            )
        for spec, shape in zip(self.any_batch.inputs, shapes):
            if not fits(spec.shape, shape):
                raise ValueError(f"input {spec.name!r}: expected shape {checks.shape_text(spec.shape)}, got {shape}")
        return with_types(self.any_batch)

    def _check_size_limits(self, shapes: Shapes) -> None:
        for spec, shape in zip(self.graph.inputs, shapes):
            for name, size in zip(spec.shape, shape):
                if size > (most := self.file.size_limits.get(str(name), size)):
                    raise ValueError(f"input {spec.name!r}: the model takes a {name} of at most {most}, got {size}")

    def require_one_count(self, shapes: Sequence[Ints]) -> None:
        """Refuse inputs that hold different numbers of examples, which the graph might broadcast."""
        if len({shape[:1] for shape in shapes}) > 1:
            for spec, shape, batched in zip(self.inputs.specs, shapes, self.batched_inputs):
                if batched and shape[:1] != shapes[0][:1]:
                    raise ValueError(
                        f"input {spec.name!r}: expected one row for each example, "
                        f"got shape {shape} beside {self.inputs.names[0]!r} of shape {shapes[0]}"
                    )

    def example(self) -> Graph:
        """The graph at a batch of 1 and some size for other dynamic axes, or as it is if it does not take those."""
        try:
            return typed_example(self.graph)
        except ModelError:
            return self.graph

    def spec(self, shapes: Shapes, choices: Choices = ()) -> ProgramSpec:
        graph = self.at(shapes, choices)[0]
        return ProgramSpec(Goal.PREDICT, graph, shapes, self.perms_for(graph.variables), graph.variables)

    def perms_for(self, names: Collection[str]) -> dict[str, Ints]:
        return {name: perm for name, perm in self.store.perms.items() if name in names}

    def run(self, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The outputs for exactly these inputs."""
        narrowed = self.inputs.convert(arrays)
        shapes = tuple([array.shape for array in narrowed])
        choices = self.choices(narrowed)
        program = self._programs.get((shapes, choices), lambda: Program(self.spec(shapes, choices)))
        outputs = self.in_file_types(program(self.store, dict(zip(self.inputs.names, narrowed))))
        for position in self.inputs.in_float64:
            if not all(np.isfinite(output).all() for output in outputs):
                _require_exact(self.inputs.names[position], arrays[position], narrowed[position])
        return outputs

    def remembered(self, key: Hashable, build: Callable[[], Program]) -> Program:
        """A program that is kept with those for predicting, until the graph changes."""
        return self._programs.get(key, build)

    def in_file_types(self, outputs: Sequence[Any]) -> tuple[np.ndarray, ...]:
        return tuple(map(_as_own_array, outputs, self.file.outputs))

    @property
    def declared_inputs(self) -> tuple[TensorSpec, ...]:
        grids = self.integer_ends.inputs
        return tuple(_declared(spec, grids.get(spec.name)) for spec in self.graph.inputs)

    @property
    def declared_outputs(self) -> tuple[TensorSpec, ...]:
        """With the grids that the quantised ones have now."""
        grids = output_grids(self.integer_ends, self.rounding, self.graph, self.store)
        return tuple(_declared(spec, grids.get(name)) for name, spec in zip(self.graph.outputs, self.file.outputs))

    def run_as_file(self, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Like `run`, but quantised outputs come as levels."""
        if not self.integer_ends.outputs:
            return self.run(arrays)
        with self.store.lock:
            pairs = list(zip(self.declared_outputs, self.run(arrays)))
        for spec, y in pairs:
            if isinstance(spec, QuantizedSpec) and np.isnan(y).any():
                raise ValueError(f"output {spec.name!r}: it is NaN, which has no level. Look for NaN in the inputs.")
        return tuple(spec.grid.levels(y) if isinstance(spec, QuantizedSpec) else y for spec, y in pairs)

    def release(self) -> None:
        """Free the packed and folded copies of the weights that were made for predicting."""
        for program in list(self._programs.items.values()):
            with self.store.lock:
                program.release()

    def checked(self, place: str, arrays: Any, known: Collection[str]) -> dict[str, np.ndarray]:
        """A user's dict of values for some of the variables `known`, as finite arrays of their types."""
        checks.instance(place, arrays, Mapping, "a dict of arrays by name")
        if unknown := [name for name in arrays if name not in known]:
            hint = checks.suggestion(str(unknown[0]), known)
            if str(unknown[0]).endswith(ADAPTER_SUFFIXES):
                hint = " Compile with the same lora=LoRA(...) first."
            raise ValueError(f"{place}: the model has no {checks.first_few(map(repr, unknown), 10)}.{hint}")
        result, unset = {}, unset_ranges(self.rounding)
        for name, values in arrays.items():
            label, held = f"{place}[{name!r}]", name in self.store.values
            current = self.store.values[name] if held else unset[name] if name in unset else self.graph.tensors[name]
            shape = self.store.shape(name) if held else current.shape
            result[name] = convert(checks.numeric(label, values), np.dtype(current.dtype), label)
            if result[name].shape != shape:
                raise ValueError(f"{label}: expected shape {shape}, got {result[name].shape}")
        return result

    @property
    def default_trainable(self) -> tuple[str, ...]:
        frozen = set(with_role(self.file.roles, Role.FROZEN))
        return tuple(name for name in self.weights if name not in frozen and (name in self.head or not self.head))

    @property
    def settable_constants(self) -> tuple[str, ...]:
        """The constants that could be variables, since no size follows from them."""
        sizes = size_sources(self.graph)
        return tuple(name for name in with_role(self.file.roles, Role.CONSTANT) if name not in sizes)

    @property
    def variances(self) -> tuple[str, ...]:
        found = {node.input(4) for node in self.graph.nodes if node.op == "BatchNorm"}
        return tuple(name for name in self.statistics if name in found)

    def set_weights(self, weights: Mapping[str, Any]) -> bool:
        """Set all of `weights` or none. A constant that gets other values becomes a frozen weight.

        Returns:
            Whether that changed the graph, as it also does by giving a quantised weight a master.
        """
        names_others = isinstance(weights, Mapping) and not weights.keys() <= self.store.values.keys()
        constants = set(self.settable_constants if names_others else ())
        arrays = self.checked(
            "weights", weights, {*self.weights, *self.statistics, *self.rounding.ties.ranges, *constants}
        )
        for name in constants.intersection(arrays):
            if np.array_equal(arrays[name], self.graph.tensors[name]):
                del arrays[name]
        variances = set(self.variances)
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise ValueError(f"weights[{name!r}]: expected finite values, got {array[~np.isfinite(array)].flat[0]}")
            if name in variances and array.min() < 0:
                raise ValueError(f"weights[{name!r}]: expected variances of at least 0, got {array.min()}")
        arrays |= ranges_for_head(self.rounding, self.store, self.head, arrays)
        ranges = [name for name in unset_ranges(self.rounding) if name in arrays]
        quantized = [name for name in arrays if name in self.store.values and self.store.is_quantized(name)]
        for name in quantized:
            if np.array_equal(arrays[name], self.store.read(name)):
                del arrays[name]
        promoted = [name for name in arrays if name in constants]
        if changed := bool(promoted or ranges) or any(name in arrays for name in quantized):
            self._hold(arrays, ranges, promoted, TensorRole(Role.FROZEN, "a constant that was given new values"))
        self.store.write(arrays)
        return changed

    def make_trainable(self, names: Collection[str]) -> None:
        """Hold `names` as float variables, whether they were constants or quantised, and the ranges that follow them."""
        promoted = [name for name in names if name not in self.store.values]
        ranges = [name for name in self.rounding.ranges_after(self.graph, names) if name not in self.store.values]
        is_packed = (self.store.is_quantized(name) for name in names if name not in promoted)
        if promoted or ranges or self.rounding.merged or any(is_packed):
            self._hold(names, ranges, promoted, TensorRole(Role.WEIGHT))

    def _hold(self, names: Collection[str], ranges: Sequence[str], constants: Sequence[str], role: TensorRole) -> None:
        """Let `names` and `ranges` take any values, and count `constants` among the weights."""
        self.store.write({name: self.graph.tensors[name] for name in constants})
        self.rounding, floats = with_masters(self.rounding, self.store, self.graph, names, ranges)
        self.store.write(floats)
        self.weights, self.statistics = (*self.weights, *constants), (*self.statistics, *ranges)
        self.use(dataclasses.replace(self.file, roles={**self.file.roles, **dict.fromkeys(constants, role)}))

    def settled(self, graph: Graph, masters: Mapping[str, Stored] = {}) -> Graph:
        """`graph` with copies of the current values, or with `masters`, on the levels and the grids that they round to."""
        copies = {name: self.store.read_stored(name) for name in graph.variables if name not in masters}
        graph = graph.replace(tensors={**graph.tensors, **copies, **masters})
        return self.rounding.settled(graph, self.store.read_all(self.rounding.ranges))

    def with_values(self, graph: Graph) -> Graph:
        """`graph` with copies of the current values in place of stand-ins."""
        return graph.replace(
            tensors={**graph.tensors, **{name: self.store.read_stored(name) for name in graph.variables}}
        )


def _as_own_array(output: Any, spec: TensorSpec) -> np.ndarray:
    """A program's output as an array that the caller may change."""
    if isinstance(output, np.ndarray) and output.dtype == spec.dtype:
        return output
    with np.errstate(over="ignore"):
        return np.asarray(output).astype(spec.dtype)


def _declared(spec: TensorSpec, grid: Grid | None) -> TensorSpec:
    return QuantizedSpec.of(spec, grid, grid.dtype) if grid else spec


def _require_exact(name: str, given: np.ndarray, used: np.ndarray) -> None:
    """Refuse results that are not finite where rounding a float64 input may be the cause."""
    if not np.array_equal(given, used, equal_nan=True) and np.isfinite(given).all():
        raise ModelError(
            f"input {name!r}: the model needs float64 here. "
            "Rounded to float32, in which graphs compute, these values gave results that are not finite."
        )
