"""`causal_conv1d`'s names, where Axolotl and LLaMA-Factory look for them."""

from fusewright.compat.fla.modules.causal_conv1d import ShortConvolution, causal_conv1d, causal_conv1d_update

__all__ = ["ShortConvolution", "causal_conv1d", "causal_conv1d_update"]
