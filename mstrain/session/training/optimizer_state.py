"""An optimizer's variables, its count of updates, and its learning rate."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from mstrain import checks
from mstrain.session.network.core import Network
from mstrain.session.optimizers.base import Optimizer
from mstrain.session.optimizers.stored import StoredOptimizer
from mstrain.session.programs.recipe import LOSS_SCALE
from mstrain.session.training.setup import Rate, Setup

_COUNT = "optimizer/updates"
_CLEAN_STEPS = "optimizer/steps_at_this_loss_scale"
_FIRST_SCALE, _LARGEST_SCALE, _STEPS_TO_DOUBLE = 1024, 65536, 1000


def check_rate(optimizer: Optimizer, rate: Rate) -> None:
    """Refuse a rate or schedule that `optimizer` cannot take."""
    if rate is not None and not optimizer.rate_variables():
        raise ValueError(
            f"learning_rate: {optimizer.label} owns its rate. To set one, build it with optax.inject_hyperparams and a "
            "constant rate, or use a named optimizer."
        )
    if callable(rate):
        _rate_at(rate, 0)


class OptimizerState:
    """Puts an optimizer's variables into the store, and drives its rate.

    Attributes:
        updates: How many updates were accepted, which is the position in a schedule.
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
        self._scales_loss = setup.precision == "float16"
        if self._scales_loss:
            network.store.write({LOSS_SCALE: np.array(_FIRST_SCALE, np.float32), _CLEAN_STEPS: np.zeros((), np.int32)})
            self.names += [LOSS_SCALE, _CLEAN_STEPS]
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
        """The rate of the next update, with the digits that it was given in."""
        return float(str(self._network.store.read(self._rates[0]).reshape(-1)[0])) if self._rates else None

    def set_rate(self, rate: Any) -> None:
        if not self._rates:
            check_rate(self._optimizer, rate)
        self._write_rate(
            _rate_at(rate, self.updates) if callable(rate) else checks.number("learning_rate", rate, minimum=0)
        )
        self._network.store.written.update(self._rates)
        self.schedule = _fast(rate) if callable(rate) else None

    def _write_rate(self, rate: float) -> None:
        store = self._network.store
        store.values.update((name, np.full(store.shape(name), rate, np.float32)) for name in self._rates)

    def count_update(self, count: int | None = None) -> None:
        self.updates = self.updates + 1 if count is None else count
        if self.schedule:
            self._write_rate(_rate_at(self.schedule, self.updates))

    def adjust_loss_scale(self, accepted: bool) -> None:
        """Under float16, halve the scale after an overflow, and double it after many steps without one."""
        if self._scales_loss:
            values = self._network.store.values
            scale, clean = float(values[LOSS_SCALE]), int(values[_CLEAN_STEPS]) + 1
            if not accepted or clean >= _STEPS_TO_DOUBLE:
                scale, clean = min(2 * scale, _LARGEST_SCALE) if accepted else max(scale / 2, 1), 0
            values.update({LOSS_SCALE: np.array(scale, np.float32), _CLEAN_STEPS: np.array(clean, np.int32)})

    @property
    def can_lower_loss_scale(self) -> bool:
        return self._scales_loss and float(self._network.store.values[LOSS_SCALE]) > 1

    def read(self) -> dict[str, np.ndarray]:
        return {**self._network.store.read_all(self.names), _COUNT: np.array(self.updates)}

    def write(self, state: Mapping[str, Any]) -> None:
        """Set any part of what `read` returns: all of it, or none."""
        state = dict(checks.instance("state", state, Mapping, "a dict of arrays by name"))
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


def _fast(schedule: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`schedule`, compiled if it computes with JAX: op by op it would take longer than a small model's step."""
    try:
        jax.eval_shape(schedule, 0)
    except TypeError:
        return schedule
    return jax.jit(schedule)
