"""Passes over data: batches, the train loop and checkpoints."""
