"""Stands in for `liger_kernel.transformers.model`, without its copies of models' code."""
