"""The state of one `fit` or `evaluate`, as hooks and callbacks see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Run:
    """What every hook of a callback receives.

    Attributes:
        model: The model, which a callback may read and change.
        epoch: The model's count of epochs, from 0.
        step: The batch within the epoch, from 0.
        end_epoch: The count at which this run ends.
        steps: The batches in an epoch, if that is known.
        tokens: For a loader of text, the tokens in each batch of this epoch, without padding.
        training: Whether this is `fit`, not an evaluation.
        validating: Whether this is the evaluation that follows an epoch of `fit`.
        resumed: Whether `fit` goes on from a checkpoint. Callbacks get their state back after `on_train_begin`.
        require_finite: In `fit`, a function that raises `FloatingPointError` if the model has stopped predicting finite
            values. Call it before you save the model over an earlier one.
    """

    model: Any
    epoch: int = 0
    step: int = 0
    end_epoch: int = 1
    steps: int | None = None
    tokens: Sequence[int] = field(default=(), repr=False, kw_only=True)
    training: bool = False
    validating: bool = False
    resumed: bool = False
    stop_requested: bool = False
    read_logs: Callable[[], dict[str, Any]] = field(default=dict, repr=False)
    require_finite: Callable[[], None] = field(default=lambda: None, repr=False)

    @property
    def logs(self) -> dict[str, Any]:
        """The running loss and metrics of this epoch; at its end, the `val_` ones too."""
        return self.read_logs()

    def request_stop(self) -> None:
        """End the run after the current step. The hooks that end the epoch and the run are still called."""
        self.stop_requested = True
