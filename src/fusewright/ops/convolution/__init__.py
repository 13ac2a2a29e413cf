"""The short causal depthwise convolution."""
