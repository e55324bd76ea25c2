"""Giving images and filters one layout, with few Transposes."""

from mstrain.passes.layout.placer import to_layout

__all__ = ["to_layout"]
