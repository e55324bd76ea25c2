"""Optimizers, as the nodes that they add to a step."""
