"""What holds for a graph at every size of its dynamic dimensions.

    sizes = infer_sizes(graph)
    sizes["tokens"].shape       # (batch, floordiv(length + 1, 2), 384)
    sizes.shape("tokens")       # (None, None, 384)
    sizes.constant("scale")     # array(0.125), or None unless it is that for all inputs

A claim holds for all inputs that the graph runs on, provided that no input is empty, nor any value that is reshaped.
"Unknown" is always a possible answer. An example can show that a graph does not run, never that a size is constant.
"""

from mstrain.passes.analysis.sizes.examples import typed_example
from mstrain.passes.analysis.sizes.inference import Sizes, infer_sizes

__all__ = ["Sizes", "infer_sizes", "typed_example"]
