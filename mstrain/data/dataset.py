"""What `fit`, `evaluate` and `predict` need of a loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

LABEL_NAMES = ("label", "labels", "class", "target", "y")
"""What people call the labels among columns or a batch's entries, the likeliest first."""


def is_frame(x: Any) -> bool:
    """Whether `x` is a data frame, such as those of pandas, Polars and Arrow."""
    return hasattr(type(x), "columns") and hasattr(x, "__array__")


class ModelOutput(NamedTuple):
    """What a model gives for one example, and how its loss reads the labels.

    Attributes:
        class_axes: The axes of `shape` that may hold classes.
        has_classes: The labels are classes, rather than quantities.
        is_exclusive: Each example, step or pixel has one class of several.
        is_free: The loss is a user's function, which may take labels of any shape.
        ignored: The label that does not count.
    """

    shape: tuple[int, ...]
    class_axes: tuple[int, ...]
    has_classes: bool
    is_exclusive: bool
    is_free: bool
    ignored: int


@singledispatch
def join(first: Any, second: Any) -> Any:
    """`first + second`. The loader that this gives is itself a `Dataset`, so its module registers what can be joined."""
    return NotImplemented


class Dataset(ABC):
    """Examples that can be fetched by position. The train loop shuffles, splits, batches, prefetches and resumes them.

    Attributes:
        is_prefetched: Whether another thread takes the next batch during a step, which costs more than a quick `take`.
    """

    is_prefetched = True

    @abstractmethod
    def __len__(self) -> int: ...

    def __add__(self, other: Any) -> Any:
        return join(self, other)

    def __radd__(self, other: Any) -> Any:
        return join(other, self)

    @abstractmethod
    def take(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        """The batch `(x, y)` of the examples at `indices`; `y` is None if there are no labels.

        Args:
            rng: The only source of chance for augmentation. Without it, examples come as they are.
        """

    def tokenized(self, describe: Callable[[], Any]) -> "Dataset":
        """This data, with any text as the tokens of the model that `describe` gives. It is called before `bind`."""
        return self

    @property
    def text_model(self) -> Any:
        """The `TextModel` whose tokens the examples are, or None."""
        return None

    def bind(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> "Dataset":
        """This data, prepared for a model with the given `inputs` and `metadata`.

        Raises:
            ValueError: If the loader's class names or preprocessing contradict those that the model was trained with.
        """
        return self

    def aimed_at(self, output: Callable[[tuple[int, ...]], ModelOutput]) -> "Dataset":
        """This data, with labels that suit the model's output. `fit` and `evaluate` call it after `bind`.

        Args:
            output: Takes the shape of one example. What it gives has the `shape` of the output for that example.
        """
        return self

    def masked_by(self, with_masks: Callable[[np.ndarray, np.ndarray], Any]) -> "Dataset":
        """This data, for a model that has a mask input. Lists of examples need nothing, as theirs is filled later.

        Args:
            with_masks: Gives the model's inputs for a batch of one size, from the (examples, rank) sizes before padding.
        """
        return self

    def carrying_order(self, batch_size: int) -> np.ndarray | None:
        """For `carry`: an order in which each row of a batch goes on from that of the last. None keeps their own."""
        return None

    def holding_out(self, share: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """For `validation_split`: the positions of the examples that train, and of the `share` that is held out."""
        order, count = rng.permutation(len(self)), round(len(self) * share)
        return np.sort(order[count:]), np.sort(order[:count])

    def fitted_to(self, indices: np.ndarray | None = None) -> "Dataset":
        """This data, with any preprocessing that is learnt taken from the examples at `indices` alone, or from all.

        `fit` calls it after `bind`, with the examples that it does not hold out.
        """
        return self

    def verify(self) -> None:  # noqa: B027
        """Refuse the examples that cannot be read, all in one error. `fit` calls it before its first step."""

    def digest(self) -> str | None:
        """Text that changes with the examples, their labels and their order, but not with where they are stored.

        A checkpoint is refused for data with another digest. With None, only the number of examples is compared.
        """
        return None

    @property
    def lengths(self) -> np.ndarray | None:
        """Each example's length, if they may differ. `take` then gives lists of arrays, which are padded for it."""
        return None

    @property
    def augments(self) -> bool:
        """Whether an example differs from epoch to epoch."""
        return False

    @property
    def metadata(self) -> dict[str, Any]:
        """The class names and preprocessing that a model trained on this data carries."""
        return {}
