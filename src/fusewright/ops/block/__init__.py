"""A transformer layer as one autograd node: its norms, products, attention and residual adds, on flat tokens."""
