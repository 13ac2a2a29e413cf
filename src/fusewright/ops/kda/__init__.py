"""Kimi Delta Attention, the gated delta rule, and the short convolution in front of them."""
