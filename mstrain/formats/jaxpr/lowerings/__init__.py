"""Ops for each of JAX's primitives. Importing a family enters its functions in `LOWERINGS`."""

from mstrain.formats.jaxpr.lowerings import arithmetic, indexing, layers, shapes
from mstrain.formats.jaxpr.lowerings.table import LOWERINGS, Equation

__all__ = ["LOWERINGS", "Equation", "arithmetic", "indexing", "layers", "shapes"]
