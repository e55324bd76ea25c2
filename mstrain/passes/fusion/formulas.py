"""Groups of elementwise, rearranging and summing nodes become one formula on views.

    Softmax(Add(scores, Expand(mask)))  ->  Formula(scores, mask)

Between two kernels even a cheap node of XLA's is dear: it cuts the step's program in two, and its operand and result
are fresh memory. So whatever is left there is served, if it can be.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.kernels import terms
from mstrain.kernels.operators.strided import Assignment
from mstrain.ops import OPS
from mstrain.ops.kernel_ops import PREFIX
from mstrain.passes.fusion.plan import FusionBuilder
from mstrain.passes.fusion.translation import ALONG_ROWS, parts_of
from mstrain.passes.fusion.views import Operands

_WORTH_A_KERNEL = 1024  # elements of a value that is computed before any kernel


def _append_call(plan: FusionBuilder, parts: Sequence[Assignment], output: str) -> None:
    operands = Operands(plan)
    numbered = tuple(part._replace(formula=terms.with_views(part.formula, operands.numbered)) for part in parts)
    for position, name in enumerate(operands.names):
        if plan.types[name].dtype != np.float32:
            operands.names[position] = plan.add("Cast", name, dtype=np.dtype(np.float32))
    plan.call("KernelFormula", operands.names, [output], parts=numbered, shape=plan.shape(output))


def _fuse(graph: Graph, accepts: Callable[[str, Sequence[Assignment], set[str], set[str]], bool]) -> Graph:
    """Serve the values that `accepts(name, parts, what kernels read, what XLA reads)`, deciding from the last one back."""
    chosen: dict[Node, dict[str, Any]] = {}
    by_kernels, by_xla = set[str](), set(graph.results)
    for node in reversed(graph.nodes):
        outputs = [name for name in node.outputs if name in by_kernels or name in by_xla]
        if node.op.startswith(PREFIX) or OPS[node.op].reshapes:
            is_kernel = node.op.startswith(PREFIX)
            by_kernels.update(node.reads if outputs and (is_kernel or outputs[0] in by_kernels) else ())
            by_xla.update(node.reads if outputs and not is_kernel and outputs[0] in by_xla else ())
            continue
        found = {name: parts_of(graph, node, name) for name in outputs}
        if all(parts and accepts(name, parts, by_kernels, by_xla) for name, parts in found.items()):
            chosen[node] = found
            by_kernels.update(
                view.tensor for parts in found.values() for part in parts or () for view in terms.views_in(part.formula)
            )
        else:
            by_xla.update(node.reads)
    plan = FusionBuilder(graph)
    for node in graph.nodes:
        for output, parts in chosen.get(node, {}).items():
            _append_call(plan, parts, output)
        if node not in chosen:
            plan.keep(node)
    return plan.finish()


def fuse_softmax(graph: Graph) -> Graph:
    """Serve each softmax over the last axis, and its gradient, with the scales and masks around them."""
    if not any(node.op in ALONG_ROWS for node in graph.nodes):
        return graph
    return _fuse(graph, lambda name, parts, *readers: any(terms.row_reductions(part.formula) for part in parts))


def fuse_remainder(graph: Graph) -> Graph:
    """Serve the nodes between two kernels, and the large ones that only kernels read."""
    calls = [node for node in graph.nodes if node.op.startswith(PREFIX)]
    after = graph.descendants(name for node in calls for name in node.outputs if name)
    before = graph.ancestors(name for node in calls for name in node.reads)

    def accepts(name: str, parts: Sequence[Assignment], by_kernels: set[str], by_xla: set[str]) -> bool:
        is_large = graph.types[name].size >= _WORTH_A_KERNEL
        return (name in before or is_large) if name in after else is_large and name not in by_xla

    return _fuse(graph, accepts)
