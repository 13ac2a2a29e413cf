"""Embedding with a deterministic backward pass."""
