"""Op definitions by family, and the function that evaluates a graph."""

# Importing a family puts its ops into `OPS`. The fusion pass imports `served`, the ops that kernels serve.
from mstrain.ops import (  # noqa: F401
    activations,
    control,
    convolution,
    elementwise,
    gradients,
    indexing,
    linear,
    lite,
    lite_losses,
    losses,
    normalization,
    optimizers,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    scheduling,
    shapes,
    signal,
)
from mstrain.ops.evaluate import evaluate, run
from mstrain.ops.registry import OPS, Op, attributes, op

__all__ = ["OPS", "Op", "attributes", "evaluate", "op", "run"]
