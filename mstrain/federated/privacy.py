"""Differentially private loss and accuracy."""

import logging
from dataclasses import dataclass

import numpy as np

from mstrain import checks
from mstrain.data.batches import Batches
from mstrain.session.training.train_session import TrainSession

_ACCURACY = "accuracy"
_MANY_CLIPPED = 0.05

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """How a device protects what Flower's mods do not: its losses, its metrics and its count of examples.

    Attributes:
        epsilon: What each evaluation spends. Its reply is epsilon-differentially private for each example.
        loss_bound: An example's loss counts as at least 0 and at most this. The noise grows with it.
    """

    epsilon: float = 1.0
    loss_bound: float = 10.0

    def __post_init__(self) -> None:
        for name in ("epsilon", "loss_bound"):
            if checks.number(name, getattr(self, name), minimum=0) == 0:
                raise ValueError(f"{name}: expected a number above 0, got 0")


def noisy_logs(session: TrainSession, batches: Batches, privacy: Privacy) -> dict[str, float]:
    """The mean loss and accuracy of the batches, by the Laplace mechanism.

    A batch adds at most 1 to the count and to each sum, once that is divided by its bound. So noise of the scale
    `totals / epsilon` on each total hides any one batch. No other metric is known to be a bounded mean.
    """
    bounds = {"loss": privacy.loss_bound} | {meter.name: 1.0 for meter in session.meters if meter.name == _ACCURACY}
    limits, totals, clipped = np.array(list(bounds.values())), np.zeros(1 + len(bounds)), 0
    for raw in batches.epoch():
        outcome = session.evaluate(session.check(*raw))
        if not outcome.weight:
            continue
        values = [outcome.loss]
        for meter, arguments in zip(session.meters, outcome.measured):
            if meter.name == _ACCURACY:
                meter.clear()
                meter.take(*arguments)
                values.append(float(meter.value()))
        if not 0 <= outcome.loss <= privacy.loss_bound:
            clipped += 1
        totals += [1, *np.clip(np.nan_to_num(values / limits, nan=1), 0, 1)]
    if clipped > _MANY_CLIPPED * totals[0]:
        _logger.warning("%d of %d losses lie outside 0 to Privacy's loss_bound, and count as it", clipped, totals[0])
    # The generator has no seed, since whoever knew that could take the noise off.
    count, *sums = totals + np.random.default_rng().laplace(scale=len(totals) / privacy.epsilon, size=len(totals))
    return dict(zip(bounds, (np.clip(np.divide(sums, max(count, 1)), 0, 1) * limits).tolist()))
