"""Passes over the training step that a `.ms` file stores."""

from mstrain.passes.stored.folded_weights import with_unfolded_weights
from mstrain.passes.stored.inference import inference_graph
from mstrain.passes.stored.loss_inputs import find_loss_inputs
from mstrain.passes.stored.losses import with_compiled_losses

__all__ = ["find_loss_inputs", "inference_graph", "with_compiled_losses", "with_unfolded_weights"]
