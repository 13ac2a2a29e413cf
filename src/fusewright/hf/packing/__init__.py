"""Keeps the documents of a packed batch apart in every layer of a stack, or refuses the batch."""
