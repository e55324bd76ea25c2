"""Train the model you already ship, on the device that holds the data."""

from mstrain.errors import ModelError

__all__ = ["ModelError"]
