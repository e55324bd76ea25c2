"""Losses, and the labels and batches that they take."""
