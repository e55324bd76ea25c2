"""Loaders, and batching."""
