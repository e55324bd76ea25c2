"""Any optax transformation as an optimizer."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mstrain.graph import TensorType
from mstrain.graph.windows import Ints, inverse
from mstrain.session.optimizers.base import PREFIX, Optimizer, Slot
from mstrain.session.step_builder import StepBuilder
from mstrain.session.store import Store, blank

_TRIAL_EXAMPLES = 3


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(state: Any) -> list[Any]:
    return [
        jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in map(jax.numpy.asarray, jax.tree.leaves(state))
    ]


def _leaf_names(state: Any) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(state))
    return [PREFIX + jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]


@dataclass(frozen=True)
class OptaxOptimizer(Optimizer):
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
            shapes = jax.tree.map(np.shape, jax.eval_shape(self._from_the_start, self._params())[0])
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

        # Its state gives it away inside any wrapper, and where it serves only some weights.
        if any(map(is_private, jax.tree.leaves(self._template(), is_leaf=is_private))):
            return True
        stacked = {name: jax.ShapeDtypeStruct((_TRIAL_EXAMPLES, *shape), np.float32) for name, shape in self.weights}
        try:
            changes, _ = jax.eval_shape(self.transformation.update, stacked, self._template(), self._params())
        except Exception:  # Ordinary transformations broadcast such gradients, or refuse them in any way.
            return False
        return jax.tree.map(np.shape, changes) == dict(self.weights)

    def first_update(self) -> float:
        """The size of a first update on made-up weights, which tells many settings apart under any release of JAX."""
        params = {name: np.full((1,) * len(shape), 100, np.float32) for name, shape in self.weights}
        return float(sum(np.abs(change).sum() for change in jax.jit(self._from_the_start)(params)[0].values()))

    def code_digest(self) -> dict[str, str]:
        """A digest of the traced code, which holds every setting and schedule, under the releases that traced it."""
        import optax

        code = jax.jit(self._from_the_start).lower(self._params()).as_text()
        if "callback" in code:  # at an address in this process
            return {}
        return {f"jax {jax.__version__}, optax {optax.__version__}": hashlib.sha256(code.encode()).hexdigest()}

    def _from_the_start(self, params: Any) -> Any:
        return self.transformation.update(
            jax.tree.map(jax.numpy.sqrt, params), self.transformation.init(params), params
        )

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        params = {name: store.read(name) for name in weights}
        leaves = jax.jit(lambda params: _plain(self.transformation.init(params)))(params)
        yield from map(Slot, _leaf_names(self._template()), map(np.asarray, leaves))

    def rate_variables(self) -> list[str]:
        state = _leaf_names(self._template())
        # An injected schedule overwrites the rate at every step.
        if any("hyperparams_states/learning_rate" in name for name in state):
            return []
        return [name for name in state if name.endswith("hyperparams/learning_rate")]

    def _params(self) -> dict[str, Any]:
        return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in self.weights}

    def _template(self) -> Any:
        return jax.eval_shape(self.transformation.init, self._params())

    def update(self, step: StepBuilder, gradients: Mapping[str, str], perms: Mapping[str, Ints]) -> dict[str, str]:
        template = self._template()
        kinds = map(TensorType.of, jax.eval_shape(_plain, template))
        state = [step.variable(name, kind) for name, kind in zip(_leaf_names(template), kinds)]
        shapes = {
            name: tuple(shape[axis] for axis in perms.get(name, range(len(shape)))) for name, shape in self.weights
        }
        names = [step.variable(name, TensorType(shape, np.dtype(np.float32))) for name, shape in shapes.items()]
        incoming = [gradients.get(name) or step.constant(blank(shapes[name])) for name in names]

        def one_update(*values: Any) -> list[Any]:
            import optax

            params, grads = (
                {
                    name: part.transpose(inverse(perms[name])) if name in perms else part
                    for name, part in zip(names, parts)
                }
                for parts in (values, values[len(names) :])
            )
            examples, structure = jax.tree.flatten(template)
            leaves = values[2 * len(names) :]
            restored = [
                jax.random.wrap_key_data(leaf) if _is_key(like) else leaf for leaf, like in zip(leaves, examples)
            ]
            changes, next_state = self.transformation.update(grads, jax.tree.unflatten(structure, restored), params)
            params = optax.apply_updates(params, changes)
            moved = [params[name].transpose(perms[name]) if name in perms else params[name] for name in names]
            return [*moved, *(leaf.astype(old.dtype) for leaf, old in zip(_plain(next_state), leaves))]

        results = step.add_many(
            "Apply", len(names) + len(state), *names, *incoming, *state, name="optimizer", function=one_update
        )
        return dict(zip((*names, *state), results))
