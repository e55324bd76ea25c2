"""JAX functions as models."""

from mstrain.formats.jaxpr.reader import read

__all__ = ["read"]
