"""From a float model to 8-bit or 4-bit layers, their checkpoint, and generation."""
