"""Liger's stand-in for transformers' `apply_rotary_pos_emb`."""

from torch import Tensor

from fusewright.compat.liger.transformers.functional import liger_rope as liger_rotary_pos_emb

__all__ = ["liger_rotary_pos_emb", "liger_rotary_pos_emb_vision"]


def liger_rotary_pos_emb_vision(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For q and k of `[tokens, heads, size]`, and tables of `[tokens, size]`."""
    q, k = liger_rotary_pos_emb(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos[None], sin[None])
    return q[0].transpose(0, 1), k[0].transpose(0, 1)
