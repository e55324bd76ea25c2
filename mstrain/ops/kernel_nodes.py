"""Nodes whose ops call the CPU kernels. They take and give `Tensor`s, which JAX never sees."""

from collections.abc import Mapping, Sequence

from mstrain.graph import Node, TensorType
from mstrain.kernels.tensor import Tensor
from mstrain.kernels.tracing import Trace, trace
from mstrain.ops.registry import OPS


def is_kernel(node: Node) -> bool:
    return node.op.startswith("Kernel")


def trace_node(node: Node, types: Mapping[str, TensorType]) -> Trace:
    """The kernels that a node runs. The trace's arguments are the distinct values that it reads, in order."""
    names = list(dict.fromkeys(node.reads))

    def run(*arguments: Tensor) -> Sequence[Tensor]:
        tensors = dict(zip(names, arguments))
        return OPS[node.op](*map(tensors.get, node.inputs), **node.attrs)

    return trace(run, [types[name] for name in names])
