"""Stands in for `fla.modules`."""

from fusewright.compat.fla.modules.causal_conv1d import ShortConvolution
from fusewright.compat.fla.modules.norm import FusedRMSNormGated

__all__ = ["FusedRMSNormGated", "ShortConvolution"]
