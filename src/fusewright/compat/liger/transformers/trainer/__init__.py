"""Stands in for `liger_kernel.transformers.trainer`, without its trainer."""
