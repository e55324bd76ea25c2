"""Whole kernels, as functions from arrays to arrays. The kernel ops call them."""
