"""FedProx on a device."""

import numpy as np

from mstrain.callbacks import Callback, Run
from mstrain.federated.weights import shared_weights


class Proximal(Callback):
    """FedProx's pull towards the round's first weights, as a step of its own: `w -= rate * mu * (w - w_first)`."""

    def __init__(self, mu: float) -> None:
        self.mu = mu

    def on_train_begin(self, run: Run) -> None:
        self._first = self._before = shared_weights(run.model, local_statistics=True)

    def on_train_step_end(self, run: Run) -> None:
        after = shared_weights(run.model, local_statistics=True)
        # Accumulating and skipped steps change nothing.
        if not all(np.array_equal(after[name], self._before[name]) for name in after):
            share = run.model.learning_rate * self.mu
            self._before = {name: after[name] - share * (self._before[name] - self._first[name]) for name in after}
            run.model.set_weights(self._before)
