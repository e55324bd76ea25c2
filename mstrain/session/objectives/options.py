"""A named loss with its options, as users write it."""

import dataclasses
from dataclasses import KW_ONLY, dataclass

import numpy as np

from mstrain import checks
from mstrain.ops.training.losses import IGNORED_LABEL

_OUTPUT_OPTIONS = ("from_logits", "class_axis")
_OPTIONS = {
    "cross_entropy": (*_OUTPUT_OPTIONS, "ignore_label", "label_smoothing"),
    "binary_cross_entropy": (*_OUTPUT_OPTIONS, "ignore_label", "label_smoothing"),
    "kl": _OUTPUT_OPTIONS,
    "dice": (*_OUTPUT_OPTIONS, "ignore_label"),
    "ctc": (*_OUTPUT_OPTIONS, "ignore_label"),
    "mse": (),
    "l1": (),
    "smooth_l1": (),
}
LOSS_NAMES = tuple(_OPTIONS)


@dataclass(frozen=True, repr=False)
class Loss:
    """A named loss with its options. Metrics on its output follow them, and an option that does not apply is refused.

    Example:
        >>> model.compile("adam", Loss("cross_entropy", ignore_label=255, label_smoothing=0.1))

    Attributes:
        name: "cross_entropy", "binary_cross_entropy", "kl", "dice", "ctc", "mse", "l1" or "smooth_l1".
        from_logits: Whether the output holds logits rather than probabilities. None finds out from the graph. The model
            and its exports remember what is set.
        class_axis: The output's axis of classes. None finds out from the graph. It is remembered too.
        ignore_label: The label that does not count.
        label_smoothing: The share of each label that is spread evenly over the classes.
        weight: A factor on the loss.
    """

    name: str
    _: KW_ONLY
    from_logits: bool | None = None
    class_axis: int | None = None
    ignore_label: int = IGNORED_LABEL
    label_smoothing: float = 0.0
    weight: float = 1.0

    def __post_init__(self) -> None:
        checked = {
            "name": checks.choice("loss", self.name, LOSS_NAMES),
            "from_logits": None if self.from_logits is None else checks.flag("from_logits", self.from_logits),
            "class_axis": None if self.class_axis is None else checks.integer("class_axis", self.class_axis),
            "ignore_label": checks.integer("ignore_label", self.ignore_label),
            "label_smoothing": checks.number("label_smoothing", self.label_smoothing, minimum=0, maximum=1),
            "weight": checks.number("weight", self.weight, minimum=0),
        }
        for option, value in checked.items():
            object.__setattr__(self, option, value)
        for option in self._changed():
            if option not in ("weight", *_OPTIONS[self.name]):
                takers = ", ".join(repr(name) for name, options in _OPTIONS.items() if option in options)
                raise ValueError(f"{option}: the loss {self.name!r} has no such option. It applies to {takers}.")
        if self.class_axis == 0:
            raise ValueError("class_axis: expected an axis other than 0, which holds the examples")
        if self.name == "binary_cross_entropy" and self.ignore_label in (0, 1):
            raise ValueError(f"ignore_label: expected a value that is no binary label, got {self.ignore_label}")
        if abs(self.ignore_label) > np.iinfo(np.int32).max:
            raise ValueError(f"ignore_label: expected a value that fits in int32, got {self.ignore_label}")

    def _changed(self) -> dict[str, object]:
        """The options that differ from their defaults."""
        options = dataclasses.fields(self)[1:]
        return {each.name: getattr(self, each.name) for each in options if getattr(self, each.name) != each.default}

    def __repr__(self) -> str:
        options = (f"{option}={value!r}" for option, value in self._changed().items())
        return f"Loss({', '.join([repr(self.name), *options])})"

    def __str__(self) -> str:
        return repr(self) if self._changed() else self.name
