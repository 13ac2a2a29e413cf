"""RMSNorm, with its residual and gated forms, and LayerNorm."""
