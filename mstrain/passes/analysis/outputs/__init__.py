"""What an output means: logits, log-probabilities or probabilities, and where its classes lie.

Losses, metrics, new heads and the command line all read this one analysis.
"""

from mstrain.passes.analysis.outputs.meaning import OutputMeaning, Scale, find_meaning
from mstrain.passes.analysis.outputs.stated import ACTIVATIONS, LINEAR, SIGMOID, SOFTMAX, StatedOutput

__all__ = ["ACTIVATIONS", "LINEAR", "SIGMOID", "SOFTMAX", "OutputMeaning", "Scale", "StatedOutput", "find_meaning"]
