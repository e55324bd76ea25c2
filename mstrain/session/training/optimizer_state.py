"""An optimizer's variables, its count of updates, and its learning rate."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from mstrain import checks
from mstrain.session.network.core import Network
from mstrain.session.optimizers.base import BaseOptimizer
from mstrain.session.optimizers.stored import StoredOptimizer
from mstrain.session.training.setup import Rate, Setup

RETIRED = ("optimizer/loss_scale", "optimizer/steps_at_this_loss_scale")
"""The state of loss scaling, which release 0.1.0 saved under float16 and which is ignored when read."""

_COUNT = "optimizer/updates"


def check_rate(optimizer: BaseOptimizer, rate: Rate) -> None:
    """Refuse a rate or schedule that `optimizer` cannot take."""
    if rate is not None and not optimizer.rate_variables():
        raise ValueError(
            f"learning_rate: {optimizer.label} owns its rate. To set one, build it with optax.inject_hyperparams and a "
            "constant rate, or use a named optimizer."
        )
    if callable(rate):
        _rate_at(rate, 0)


class OptimizerState:
    """Puts an optimizer's variables into the store, and sets its learning rate.

    Attributes:
        updates: How many updates were accepted, which is the position in a schedule.
        unaveraged: For each weight that is a moving average, the variable that steps train in its place.
    """

    def __init__(self, network: Network, setup: Setup) -> None:
        self._network, self._optimizer = network, setup.optimizer
        self.names: list[str] = []
        if setup.stored and isinstance(setup.optimizer, StoredOptimizer):
            self.names = [*setup.optimizer.owners, *setup.optimizer.scalars]
        else:
            for slot in setup.optimizer.slots(network.store, setup.trainable):
                network.store.add_slot(*slot)
                self.names.append(slot.name)
        # Groups of weights share some variables.
        self.names = list(dict.fromkeys(self.names))
        stored_as = setup.optimizer.stored_as()
        self.unaveraged = {name: stored_as[name] for name in setup.trainable if name in stored_as}
        self._rates = setup.optimizer.rate_variables()
        self.schedule: Callable[[Any], Any] | None = None
        self.updates = 0
        if setup.learning_rate is not None:
            self.set_rate(setup.learning_rate)

    def uninstall(self) -> None:
        training = self._network.file.training
        self._network.store.remove(name for name in self.names if not (training and name in training.step.variables))

    @property
    def rate(self) -> float | None:
        """The rate of the next update. Going through text gives 0.1 for float32's 0.1, not 0.10000000149."""
        return float(str(self._network.store.read(self._rates[0]).reshape(-1)[0])) if self._rates else None

    def set_rate(self, rate: Any) -> None:
        if not self._rates:
            check_rate(self._optimizer, rate)
        if callable(rate):
            self._write_rate(_rate_at(rate, self.updates))
            self.schedule = _compiled_if_possible(rate)
        else:
            self._write_rate(checks.number("learning_rate", rate, minimum=0))
            self.schedule = None
        self._network.store.written.update(self._rates)

    def _write_rate(self, rate: float) -> None:
        store = self._network.store
        store.values.update((name, np.full(store.shape(name), rate, np.float32)) for name in self._rates)

    def count_update(self, count: int | None = None) -> None:
        self.updates = self.updates + 1 if count is None else count
        if self.schedule:
            self._write_rate(_rate_at(self.schedule, self.updates))

    def with_unaveraged(self, names: Collection[str]) -> list[str]:
        """`names`, and the variables that steps train in their place."""
        return [*names, *(self.unaveraged[name] for name in names if name in self.unaveraged)]

    def restart_averages(self, names: Iterable[str]) -> None:
        """Let training go on from the values that these weights have now."""
        store = self._network.store
        store.write({self.unaveraged[name]: store.read(name) for name in names if name in self.unaveraged})

    def read(self) -> dict[str, np.ndarray]:
        return {**self._network.store.read_all(self.names), _COUNT: np.array(self.updates)}

    def write(self, state: Mapping[str, Any]) -> None:
        """Set any part of what `read` returns: all of it, or none."""
        checks.instance("state", state, Mapping, "a dict of arrays by name")
        state = {name: value for name, value in state.items() if name not in RETIRED}
        count = checks.integer(f"state[{_COUNT!r}]", np.asarray(state.pop(_COUNT, self.updates)).item(), minimum=0)
        arrays = self._network.checked("state", state, self.names)
        for name, array in arrays.items():
            if np.isnan(array).any():
                raise ValueError(f"state[{name!r}]: expected numbers, got nan")
            if name in self._rates:
                checks.number(f"state[{name!r}]", array.min(), minimum=0)
        self._network.store.write(arrays)
        self.count_update(count)


def _rate_at(schedule: Callable[[Any], Any], count: int) -> float:
    return checks.number(f"learning_rate at update {count}", schedule(count), minimum=0)


def _compiled_if_possible(schedule: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`schedule`, compiled if it computes with JAX: op by op it would take longer than a small model's step."""
    try:
        jax.eval_shape(schedule, 0)
    except TypeError:
        return schedule
    return jax.jit(schedule)
