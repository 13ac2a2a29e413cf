"""SmoothQuant: from a float model to int8 layers, their checkpoint, and generation."""
