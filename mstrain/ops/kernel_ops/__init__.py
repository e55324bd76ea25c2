"""Ops that call the CPU kernels. Only the fusion pass creates their nodes, and all their names start with Kernel."""

from mstrain.ops.kernel_ops import table  # noqa: F401 - registers the ops
