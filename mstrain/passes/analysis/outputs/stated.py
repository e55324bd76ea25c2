"""What a user has said of an output."""

from typing import NamedTuple

LINEAR, SOFTMAX, SIGMOID = "linear", "softmax", "sigmoid"
ACTIVATIONS = (LINEAR, SOFTMAX, SIGMOID)


class StatedOutput(NamedTuple):
    """None leaves a fact to the analysis.

    Attributes:
        activation: One of `ACTIVATIONS`.
    """

    activation: str | None = None
    class_axis: int | None = None
