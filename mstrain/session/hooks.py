"""What the train loop calls at fixed points."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mstrain.session.run import Run


@dataclass(frozen=True)
class Hook:
    """Functions by the point at which they run, such as "on_train_step_end", and their state for checkpoints."""

    name: str
    functions: Mapping[str, Callable[[Run], object]]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def at_point(hooks: Sequence[Hook], point: str) -> Callable[[Run], None]:
    """One function that runs the hooks of `point` in order."""
    functions = [hook.functions[point] for hook in hooks if point in hook.functions]

    def call(run: Run) -> None:
        for function in functions:
            function(run)

    return call
