"""Ops that slide a window over an image, or read it at other places."""
