"""Stands in for `fla.layers`."""

from fusewright.compat.fla.layers.kda import KimiDeltaAttention
from fusewright.compat.fla.layers.mamba import Mamba
from fusewright.compat.fla.layers.mamba2 import Mamba2

__all__ = ["KimiDeltaAttention", "Mamba", "Mamba2"]
