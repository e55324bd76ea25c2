"""The check for non-finite values, optimizers and embeddings on the kernels."""

from typing import Any

from mstrain.kernels import embedding, updates
from mstrain.ops.registry import Array, op
from mstrain.ops.served.calls import kernel_target, served

served("ServedLookUp")(embedding.look_up)
served("ServedSegmentSum")(embedding.segment_sum)
served("ServedSumRows")(embedding.sum_rows)
served("ServedCheckFinite")(updates.check_finite)


@op("ServedUpdate")
def update(accepted: Array, *inputs: Any, rule: str, arity: int, attrs: tuple) -> list[Array]:
    """The committed state of several nodes of one op, which have `arity` inputs each."""
    nodes = [inputs[start : start + arity] for start in range(0, len(inputs), arity)]
    return updates.update(kernel_target(), rule, accepted, nodes, dict(attrs))


@op("ServedTableUpdate")
def update_table(accepted: Array, places: Array, *inputs: Any, rule: str, attrs: tuple) -> list[Array]:
    """The same for one node, whose gradient is the sums of a ServedSumRows."""
    return updates.update_table(kernel_target(), rule, accepted, places, inputs, dict(attrs))
