"""What the loaders' tests share."""

import numpy as np

from mstrain.graph import TensorSpec


def takes(*shape, dtype=np.float32):
    return (TensorSpec("x", (None, *shape), np.dtype(dtype)),)


def everything(data, seed=None):
    return data.take(np.arange(len(data)), None if seed is None else np.random.default_rng(seed))
