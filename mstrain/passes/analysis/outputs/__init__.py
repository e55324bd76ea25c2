"""What an output means."""

from mstrain.passes.analysis.outputs.stated import ACTIVATIONS, LINEAR, SIGMOID, SOFTMAX, StatedOutput

__all__ = ["ACTIVATIONS", "LINEAR", "SIGMOID", "SOFTMAX", "StatedOutput"]
