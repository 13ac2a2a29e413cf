"""The compressed-tensors checkpoint. docs/quantization.md describes its files."""
