"""Generating text with a decoder, a token at a time."""
