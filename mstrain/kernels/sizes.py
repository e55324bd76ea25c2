"""Cutting counts into blocks."""

import numpy as np

FLOAT_BYTES = np.dtype(np.float32).itemsize  # of what kernels compute in: activations, sums and packed panels


def ceil_div(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)


def round_up(count: int, multiple: int) -> int:
    """Return the first multiple that is at least `count`."""
    return ceil_div(count, multiple) * multiple


def split(count: int, size: int) -> list[tuple[int, int]]:
    """Return (length, how many) of the blocks that cover `count`."""
    return [(length, times) for length, times in ((size, count // size), (count % size, 1)) if length and times]


def lanes_of(columns: int, width: int) -> list[int]:
    """Return how many of `columns` floats lie in each vector."""
    return [min(width, columns - start) for start in range(0, columns, width)]


def even_size(count: int, most: int, multiple: int = 1, shares: int = 1) -> int:
    """Return the size, a multiple of `multiple`, that cuts `count` evenly into the fewest pieces of about `most`.

    Args:
        shares: As far as the size allows, each of so many gets the same number of pieces.
    """
    pieces = round_up(ceil_div(count, max(most, multiple)), shares)
    return ceil_div(count, pieces * multiple) * multiple
