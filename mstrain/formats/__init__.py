"""Readers and writers. They translate at the edge, and know nothing of sessions."""
