"""Recovers padding and packing from the whole mask that transformers makes for SDPA, once for all layers.

A guess counts only if it gives that same mask again, so nothing depends on how the model built it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.ops.attention.plan import AttentionPlan, prepare_attention

_known = WeakIdKeyDictionary()


def _packed(seen: Tensor, causal: bool) -> AttentionPlan | None:
    """As one row of the batch's tokens."""
    batch, tokens, _ = seen.shape
    starts = F.pad(~seen.diagonal(-1, 1, 2), (1, 0), value=True)
    document = starts.cumsum(1)
    together = document[:, :, None] == document[:, None, :]
    if not torch.equal(seen, together.tril_() if causal else together):
        return None
    bounds = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=batch * tokens)
    return prepare_attention(1, batch * tokens, batch * tokens, seen.device, causal=causal, cu_seqlens=bounds)


def _recover(seen: Tensor) -> AttentionPlan | None:
    (batch, queries, keys), real = seen.shape, seen[:, -1].clone()
    everywhere = real[:, None].expand_as(seen)
    # In this order: few real keys for many queries look causal too, and a causal plan would zero those queries.
    for causal in (False, True):
        if torch.equal(seen, everywhere.tril(keys - queries) if causal else everywhere):
            return prepare_attention(batch, queries, keys, seen.device, causal=causal, padding_mask=real)
    return _packed(seen, True) or _packed(seen, False) if queries == keys else None


def plan_of(mask: Any, q: Tensor, k: Tensor) -> AttentionPlan | None:
    """None for any other mask, such as a sliding window's."""
    if (
        type(mask) is not Tensor
        or mask.dtype is not torch.bool
        or mask.shape != (q.shape[0], 1, q.shape[2], k.shape[2])
    ):
        return None
    version = 0 if mask.is_inference() else mask._version
    if mask not in _known or _known[mask][0] != version:
        with _disable_current_modes():  # selective checkpointing matches a pass's operators with its second run's
            _known[mask] = version, _recover(mask[:, 0]) if mask.device == q.device else None
    return _known[mask][1]  # type: ignore[no-any-return]
