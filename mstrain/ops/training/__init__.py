"""Ops that only training steps have: losses, gradients and updates."""
