"""A model's graph with its weights: its inputs, predictions, adapters and heads."""
