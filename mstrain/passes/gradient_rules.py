from mstrain.passes.differentiate.rules import RULES, Backward, Gradients  # noqa: F401
