"""Passes that turn nodes, and groups of nodes, into ops that call the CPU kernels. See docs/kernels.md.

Their order is in `session/programs/lowering.py`. A node that none of them takes is left to XLA.
"""
