"""Stands in for `fla.layers`."""

from fusewright.compat.fla.layers.kda import KimiDeltaAttention

__all__ = ["KimiDeltaAttention"]
