"""Any optax transformation as an optimizer."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mstrain.graph.windows import Ints, inverse
from mstrain.session.optimizers.base import PREFIX, BaseOptimizer, PendingUpdate, Slot
from mstrain.session.store import Store, blank

_SAMPLE_BATCH_SIZE = 3


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_array(leaf: Any) -> Any:
    """A leaf of a state as the store holds it: a random key as plain integers, and any float as float32."""
    leaf = jax.numpy.asarray(leaf)
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    return leaf.astype(np.float32) if jax.dtypes.issubdtype(leaf.dtype, np.floating) else leaf


def _as_leaf(array: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(array) if _is_key(like) else array.astype(like.dtype)


def _state_arrays(state: Any) -> list[Any]:
    return [_as_array(leaf) for leaf in jax.tree.leaves(state)]


def _leaf_names(state: Any) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(state))
    return [PREFIX + jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]


@dataclass(frozen=True)
class OptaxOptimizer(BaseOptimizer):
    """An optax transformation. It sees the weights as a dict by name, in the source's layout."""

    transformation: Any
    weights: tuple[tuple[str, Ints], ...]

    @property
    def label(self) -> str:
        return "an optax transformation"

    def checked(self) -> "OptaxOptimizer":
        """This optimizer, unless its update needs more than gradients, state and weights, as a line search does."""
        try:
            if self._wants_each_example():
                raise ValueError(
                    "optimizer: the transformation wants each example's gradient, as DP-SGD does, but a step has only "
                    "the batch's mean. It would train wrongly, and give no privacy."
                )
            shapes = jax.tree.map(np.shape, jax.eval_shape(self._first_step, self._abstract_params())[0])
        except (TypeError, AttributeError) as error:
            raise TypeError(
                f"optimizer: the transformation must work as update(grads, state, params), on dicts of weights: {error}"
            ) from error
        for name, shape in self.weights:
            if isinstance(shapes, dict) and shape[1:] and shapes.get(name) == shape[1:]:
                raise ValueError(
                    f"optimizer: expected an update of shape {shape} for {name!r}, got {shape[1:]}. "
                    "The transformation seems to want each example's gradient, but a step has only the batch's mean."
                )
        return self

    def _wants_each_example(self) -> bool:
        """Whether the transformation takes the first axis of a gradient for the examples, and reduces it."""
        import optax

        def is_private(part: Any) -> bool:
            return isinstance(part, optax.contrib.DifferentiallyPrivateAggregateState)

        # DP-SGD's state shows even inside a wrapper, or where it applies to only some weights.
        if any(map(is_private, jax.tree.leaves(self._abstract_state(), is_leaf=is_private))):
            return True
        stacked = {name: jax.ShapeDtypeStruct((_SAMPLE_BATCH_SIZE, *shape), np.float32) for name, shape in self.weights}
        try:
            changes, _ = jax.eval_shape(
                self.transformation.update, stacked, self._abstract_state(), self._abstract_params()
            )
        except Exception:  # Ordinary transformations broadcast such gradients, or refuse them in any way.
            return False
        return jax.tree.map(np.shape, changes) == dict(self.weights)

    def first_update(self) -> float:
        """The size of a first update on dummy weights. It tells many settings apart, whatever the release of JAX."""
        params = {name: np.full((1,) * len(shape), 100, np.float32) for name, shape in self.weights}
        return float(sum(np.abs(change).sum() for change in jax.jit(self._first_step)(params)[0].values()))

    def code_digest(self) -> dict[str, str]:
        """A digest of the traced code, which holds every setting and schedule, under the releases that traced it."""
        import optax

        # The code holds the function's name, so checkpoints depend on it.
        def _from_the_start(params: Any) -> Any:
            return self._first_step(params)

        code = jax.jit(_from_the_start).lower(self._abstract_params()).as_text()
        if "callback" in code:  # whose address differs from process to process
            return {}
        return {f"jax {jax.__version__}, optax {optax.__version__}": hashlib.sha256(code.encode()).hexdigest()}

    def _first_step(self, params: Any) -> Any:
        return self.transformation.update(
            jax.tree.map(jax.numpy.sqrt, params), self.transformation.init(params), params
        )

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        params = {name: store.read(name) for name in weights}
        leaves = jax.jit(lambda params: _state_arrays(self.transformation.init(params)))(params)
        state = self._abstract_state()
        for name, leaf, (path, _) in zip(_leaf_names(state), leaves, jax.tree.leaves_with_path(state)):
            # A leaf under a weight's name is kept in that weight's layout, so that one loop covers both.
            owners = [part.key for part in path if isinstance(part, jax.tree_util.DictKey) and part.key in params]
            yield Slot(name, np.asarray(leaf), owners[-1] if owners else "")

    def rate_variables(self) -> list[str]:
        state = _leaf_names(self._abstract_state())
        # An injected schedule overwrites the rate at every step.
        if any("hyperparams_states/learning_rate" in name for name in state):
            return []
        return [name for name in state if name.endswith("hyperparams/learning_rate")]

    def _abstract_params(self) -> dict[str, Any]:
        return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in self.weights}

    def _abstract_state(self) -> Any:
        return jax.eval_shape(self.transformation.init, self._abstract_params())

    def apply(self, update: PendingUpdate) -> None:
        from mstrain.session.optimizers.tracing import read_update  # A model that is only loaded needs no jaxpr reader.

        builder, template = update.builder, self._abstract_state()
        weights, state = [update.variable(name, shape) for name, shape in self.weights], _leaf_names(template)
        for name, leaf in zip(state, jax.eval_shape(_state_arrays, template)):
            update.variable(name, leaf.shape, leaf.dtype)
        gradients = [
            update.gradients.get(name) or builder.constant(blank(builder.types[name].shape)) for name in weights
        ]
        variables, inputs = (*weights, *state), (*gradients, *weights, *state)
        step = functools.partial(self._step, template, [update.perms.get(name) for name in variables])
        if graph := read_update(step, [builder.types[name] for name in inputs], range(len(gradients))):
            results = builder.inline(graph, inputs)
        else:
            results = builder.add_many("Apply", len(variables), *inputs, name="optimizer", function=step)
        update.next_values.update((name, result) for name, result in zip(variables, results) if result != name)

    def _step(self, template: Any, perms: Sequence[Ints | None], *arrays: Any) -> list[Any]:
        """From the gradients, the weights and the state to the next weights and state, all in the store's layouts."""
        import optax

        names, count = [name for name, _ in self.weights], len(self.weights)
        given = [x.transpose(inverse(perm)) if perm else x for x, perm in zip(arrays, [*perms[:count], *perms])]
        grads, params, leaves = dict(zip(names, given)), dict(zip(names, given[count:])), given[2 * count :]
        examples, structure = jax.tree.flatten(template)
        restored = map(_as_leaf, leaves, examples)
        changes, state = self.transformation.update(grads, jax.tree.unflatten(structure, restored), params)
        params = optax.apply_updates(params, changes)
        results = [params[name] for name in names]
        results += [leaf.astype(old.dtype) for leaf, old in zip(_state_arrays(state), leaves)]
        return [x.transpose(perm) if perm else x for x, perm in zip(results, perms)]
