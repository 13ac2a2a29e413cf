"""Liger's stand-in for transformers' `apply_rotary_pos_emb`."""

from fusewright.compat.liger.transformers.functional import liger_rope as liger_rotary_pos_emb

__all__ = ["liger_rotary_pos_emb"]
