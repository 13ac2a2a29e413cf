"""Products with stored 4-bit or FP8 weights, and those of quantised experts. They serve quantised models."""
