"""Whole kernels, as functions from arrays to arrays. The served ops call them."""
