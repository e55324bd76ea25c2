"""Texts and chats as examples for a model that has a tokenizer."""
