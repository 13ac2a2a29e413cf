"""Stands in for `fla.modules`."""

from fusewright.compat.fla.modules.causal_conv1d import ShortConvolution
from fusewright.compat.fla.modules.norm import FusedLayerNormGated, FusedRMSNormGated

__all__ = ["FusedLayerNormGated", "FusedRMSNormGated", "ShortConvolution"]
