"""Stands in for `liger_kernel.ops`, without its kernels and their autograd classes."""
