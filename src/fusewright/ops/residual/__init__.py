"""Attention residuals: a softmax over the depth of a model, in place of the sum of its layers."""
