"""Products in FP8, forward and backward."""
