"""The weights that devices and the server exchange, and the checks on received ones."""

import logging
from collections.abc import Mapping

import numpy as np
from flwr.app import Array, ArrayRecord

from mstrain import Model, checks

_HEADER_BYTES = 4096
_WIDEST_FLOAT_BYTES = 8
_MOST_NAMES, _LONGEST_NAME = 5, 200
_BEYOND_CHANCE = 16

_logger = logging.getLogger(__name__)


def shared_weights(model: Model, local_statistics: bool) -> dict[str, np.ndarray]:
    """What trains, and the running statistics that move unless they stay local."""
    statistics = () if checks.flag("local_statistics", local_statistics) else model.statistic_names
    weights = model.get_weights()
    return {name: weights[name] for name in (*model.trainable_names, *statistics)}


def as_record(weights: Mapping[str, np.ndarray]) -> ArrayRecord:
    """Weights in Flower's form."""
    return ArrayRecord({name: Array(values) for name, values in weights.items()})


def checked(
    arrays: ArrayRecord, like: Mapping[str, np.ndarray], variances: tuple[str, ...], *, noisy: bool = False
) -> dict[str, np.ndarray]:
    """The contents of `arrays`, if they have the names and shapes of `like` and values that a model can hold.

    Args:
        noisy: Whether noise for privacy may have pushed variances below 0. Their absolute values are then taken.
    """
    if arrays.keys() != like.keys():
        missing, extra = (
            [name[:_LONGEST_NAME] for name in one if name not in other][:_MOST_NAMES]
            for one, other in ((like, arrays), (arrays, like))
        )
        raise ValueError(f"arrays: expected the weights that this model shares. Missing: {missing}. Unknown: {extra}.")
    weights = {name: _contents(name, array, like[name]) for name, array in arrays.items()}
    for name in variances:
        if name not in weights or not (negative := weights[name] < 0).any():
            continue
        # Noise is symmetric, so it cannot explain a whole layer of negative variances.
        if not noisy or (negative.all() and negative.size >= _BEYOND_CHANCE):
            raise ValueError(
                f"arrays: the variance {name!r} is negative. With a strategy that does not average, keep statistics local. "
                "With one that adds noise, wrap it in Screened."
            )
        _logger.warning("Took the absolute value of %d negative variances in %r", negative.sum(), name)
        weights[name] = np.abs(weights[name])
    return weights


def with_positive_variances(arrays: ArrayRecord, variances: tuple[str, ...]) -> ArrayRecord:
    """Noisy `arrays` with the absolute value of each variance. This is post-processing, so it costs no privacy."""
    return ArrayRecord(
        {name: Array(np.abs(array.numpy())) if name in variances else array for name, array in arrays.items()}
    )


def _contents(name: str, array: Array, like: np.ndarray) -> np.ndarray:
    if len(array.data) > _WIDEST_FLOAT_BYTES * like.size + _HEADER_BYTES:
        raise ValueError(f"arrays: expected {name!r} to have shape {like.shape}, got {len(array.data)} bytes")
    try:
        values = array.numpy()
    except Exception as error:
        raise ValueError(f"arrays: {name!r} is not a NumPy array") from error
    if not isinstance(values, np.ndarray) or values.shape != like.shape or values.dtype.kind != "f":
        raise ValueError(
            f"arrays: expected {name!r} to be floats of shape {like.shape}, got {array.dtype} {array.shape}"
        )
    if not (abs(values.astype(np.float64)) <= np.finfo(like.dtype).max).all():
        raise ValueError(f"arrays: {name!r} has values that are not finite")
    return values.astype(like.dtype)


def get_arrays(model: Model, *, local_statistics: bool = False) -> ArrayRecord:
    """What a compiled model shares, such as a strategy's `initial_arrays`."""
    return as_record(shared_weights(model, local_statistics))


def set_arrays(model: Model, arrays: ArrayRecord, *, local_statistics: bool = False) -> None:
    """Give a compiled model shared weights, such as a strategy's result.

    A variance that noise made negative is replaced by its absolute value.

    Raises:
        ValueError: If a name, shape or value is wrong. The model is then unchanged.
    """
    model.set_weights(checked(arrays, shared_weights(model, local_statistics), model.variance_names, noisy=True))
