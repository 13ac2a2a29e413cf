"""W8A8 products, and the kernels that feed them. They are for inference, and have no gradients."""
