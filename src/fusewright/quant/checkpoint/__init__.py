"""The compressed-tensors checkpoint."""
