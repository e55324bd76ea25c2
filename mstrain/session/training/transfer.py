"""The transfer session: a model's frozen prefix runs once for each example, and steps start from its features."""

import dataclasses
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mstrain.errors import ModelError
from mstrain.graph import Graph, TensorSpec, TensorType
from mstrain.graph.windows import Ints
from mstrain.passes.analysis.batch_size import reads_batch_size
from mstrain.passes.analysis.cost import OPERATIONS_PER_BYTE, operations
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.draws import always_drawn
from mstrain.passes.rebatch import BATCH, rebatch
from mstrain.passes.specialize import specialize
from mstrain.session.lru_cache import LruCache
from mstrain.session.network.core import Network
from mstrain.session.programs.program import Program
from mstrain.session.programs.spec import Goal, ProgramSpec
from mstrain.session.store import Store
from mstrain.session.training.feature_cache import DEFAULT_MEMORY, CacheScope, FeatureCache

_CHUNK_OPERATIONS = 4e9  # enough to hide a call's overhead
_LARGEST_CHUNK = 32


class Prefix(NamedTuple):
    """A frozen prefix, compiled for `chunk` examples at a time.

    Attributes:
        features: The name and one example's type of each value that it hands over.
        values: All that it computes, which tells apart the prefixes of different branches.
    """

    program: Program
    inputs: tuple[str, ...]
    features: tuple[tuple[str, TensorType], ...]
    variables: tuple[str, ...]
    chunk: int
    values: frozenset[Hashable]


class TransferSession:
    """Splits steps at the end of the frozen prefix, and caches features while a `fit` runs.

    A feature is found by a 128-bit hash of its example's bytes, and all are dropped when a frozen weight is replaced, so
    none is ever stale. It does not depend on the batch that its example came in, so a hit equals a miss bit for bit.
    """

    def __init__(self, network: Network, changing: Collection[str]) -> None:
        self._network, self._changing = network, changing
        self.active = False
        self._batch_size: int | None = None
        self.memory = DEFAULT_MEMORY
        self._cache: FeatureCache | None = None
        self._computed_from: dict[str, Any] = {}
        self._prefixes: LruCache[Prefix] = LruCache()

    @contextmanager
    def running(self, batch_size: int | None, *, keep: bool) -> Iterator[None]:
        """Split steps within `with`, and if `keep`, cache their features. `batch_size` is that of full batches."""
        self._batch_size = batch_size
        self.active, self._cache = True, FeatureCache() if keep else None
        try:
            yield
        finally:
            self.active = False
            self._stop_caching()

    def _stop_caching(self) -> None:
        if self._cache:
            self._cache.clear()
        self._cache, self._computed_from = None, {}

    def review(self, passes: int) -> None:
        """Stop caching if `passes` over the data have shown that examples never come back, as under augmentation."""
        if self._cache and passes > 1 and not self._cache.hits:
            self._stop_caching()

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Within `with`, cache hits are not counted, so `review` does not take them for a sign that the data repeats."""
        cache = self._cache
        hits = cache.hits if cache else 0
        yield
        if cache:
            cache.hits = hits

    def split(self, spec: ProgramSpec, scope: CacheScope) -> tuple[Prefix | None, ProgramSpec]:
        """The prefix of `spec`, and the spec of the rest; or None and `spec`, where caching would not pay."""
        if not self.active or spec.graph.variables <= set(self._changing):
            return None, spec
        graph, data = specialize(spec.graph, spec.shapes), scope.data
        late = graph.descendants(
            [*self._changing, *spec.dropping, *always_drawn(graph), *set(graph.input_names).difference(data)]
        )
        early = graph.descendants(data) - late
        if scope.within:
            early = {name for name in early & dependents(graph, graph.variables) if name.startswith(scope.within)}
        rest = tuple(node for node in graph.nodes if early.isdisjoint(node.outputs))
        wanted = graph.results.union(*(node.reads for node in rest))
        prefix = graph.cut(name for name in graph.producers if name in early and name in wanted)
        moved = sum(graph.types[name].nbytes for name in (*prefix.input_names, *prefix.outputs))
        if (
            not prefix.variables
            or operations(prefix) < OPERATIONS_PER_BYTE * moved
            # Such features would differ between a full batch and a short one.
            or reads_batch_size(spec.graph.cut(name for name in prefix.outputs if name in spec.graph.producers))
            or not (compiled := self._compile(prefix, spec.perms, scope.variant))
        ):
            return None, spec
        inputs = (*graph.inputs, *(TensorSpec(name, *graph.types[name]) for name in prefix.outputs))
        tail = graph.replace(nodes=rest, inputs=inputs).pruned()
        shapes = tuple(graph.types[name].shape for name in tail.input_names)
        return compiled, dataclasses.replace(spec, graph=tail, shapes=shapes)

    def _compile(self, prefix: Graph, perms: Mapping[str, Ints], variant: tuple[Hashable, ...]) -> Prefix | None:
        """None unless each feature is proven to hold one row for each example, which depends on that example alone."""
        if not all(prefix.types[name].shape for name in prefix.input_names):
            return None
        count, values = prefix.types[prefix.input_names[0]].shape[0], frozenset((*prefix.producers, *variant))
        try:
            graph, axes = rebatch(prefix.replace(types={}))
        except ModelError:
            return None
        kinds = {name: prefix.types[name] for name in (*prefix.input_names, *prefix.outputs)}
        if any(axis != 0 for axis in axes) or any(kind.shape[0] != count for kind in kinds.values()):
            return None
        if any(spec.shape[0] != BATCH for spec in graph.inputs):
            return None
        rows = {name: kind._replace(shape=kind.shape[1:]) for name, kind in kinds.items()}
        chunk, largest = 1, min(self._batch_size or count, _LARGEST_CHUNK)
        while chunk < largest and chunk * operations(prefix) < count * _CHUNK_OPERATIONS:
            chunk *= 2

        def build() -> Prefix:
            shapes = tuple((chunk, *rows[name].shape) for name in prefix.input_names)
            own = {name: perm for name, perm in perms.items() if name in graph.variables}
            program = Program(ProgramSpec(Goal.PREDICT, graph, shapes, own, frozen=graph.variables))
            features = tuple((name, rows[name]) for name in prefix.outputs)
            return Prefix(program, prefix.input_names, features, tuple(graph.variables), chunk, values)

        return self._prefixes.get((chunk, values, *rows.items()), build)

    def features(self, prefix: Prefix, store: Store, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
        """The prefix's values for a batch."""
        arrays = [np.ascontiguousarray(inputs[name]) for name in prefix.inputs]
        count = len(arrays[0])
        results = [np.empty((count, *kind.shape), kind.dtype) for _, kind in prefix.features]
        missing = list(range(count))
        if cache := self._fresh_cache(prefix, store):
            keys = [(prefix.features, prefix.values, prefix.chunk, _digest(arrays, example)) for example in missing]
            missing = [example for example in missing if not _unpack(cache.get(keys[example]), results, example)]
        for start in range(0, len(missing), prefix.chunk):
            examples = missing[start : start + prefix.chunk]
            filled = np.resize(examples, prefix.chunk)
            outputs = prefix.program(store, {name: array[filled] for name, array in zip(prefix.inputs, arrays)})
            for result, output in zip(results, outputs):
                result[examples] = np.asarray(output)[: len(examples)]
        if cache:
            for example in missing:
                cache.put(keys[example], b"".join(result[example].tobytes() for result in results))
        return {name: result for (name, _), result in zip(prefix.features, results)}

    def _fresh_cache(self, prefix: Prefix, store: Store) -> FeatureCache | None:
        if self._cache:
            current = [store.values[name] for name in prefix.variables]
            former = map(self._computed_from.get, prefix.variables, current)
            if any(map(operator.is_not, current, former)):
                self._cache.clear()
            self._computed_from.update(zip(prefix.variables, current))
            self._cache.memory = self.memory
        return self._cache


def _digest(arrays: list[np.ndarray], example: int) -> bytes:
    hasher = xxhash.xxh3_128()
    for array in arrays:
        hasher.update(repr(array.shape[1:]).encode())
        hasher.update(array[example : example + 1].data)
    return hasher.digest()


def _unpack(row: bytes | None, results: list[np.ndarray], example: int) -> bool:
    """Copy a cached row into an example's place in each result, and tell whether there was one."""
    if not row:
        return False
    offset = 0
    for result in results:
        place = result[example : example + 1]
        place[...] = np.frombuffer(row, place.dtype, place.size, offset).reshape(place.shape)
        offset += place.nbytes
    return True


@dataclasses.dataclass
class AfterPrefix:
    """A step's program that starts from features."""

    session: TransferSession
    prefix: Prefix
    program: Program

    @property
    def working_bytes(self) -> int:
        return self.prefix.program.working_bytes + self.program.working_bytes

    def __call__(self, store: Store, inputs: dict[str, Any]) -> list[Any]:
        return self.program(store, inputs | self.session.features(self.prefix, store, inputs))
