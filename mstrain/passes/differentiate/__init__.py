"""Reverse-mode differentiation as a pass."""

from mstrain.passes.differentiate.rules import RULES, Backward, Gradients
from mstrain.passes.differentiate.sweep import differentiate, require_gradients

__all__ = ["RULES", "Backward", "Gradients", "differentiate", "require_gradients"]
