"""Stands in for `liger_kernel.ops.backends`."""
