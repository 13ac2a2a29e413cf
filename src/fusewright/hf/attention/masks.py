"""Recovers padding and packing from the whole mask that transformers makes for SDPA, once for all layers.

A guess counts only if it gives that same mask again, so nothing depends on how the model built it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.ops.attention.plan import AttentionPlan, prepare_attention

_T = TypeVar("_T")
_known = WeakIdKeyDictionary()


class Plans(NamedTuple):
    """Attention under the mask is the sum of attention under these."""

    main: AttentionPlan
    trailing: AttentionPlan | None = None
    """For padding that follows a causal row's real tokens. It sees them all, and a loss may score its predictions."""


def _packed(seen: Tensor, causal: bool) -> Plans | None:
    """As one row of the batch's tokens."""
    batch, tokens, _ = seen.shape
    starts = F.pad(~seen.diagonal(-1, 1, 2), (1, 0), value=True)
    document = starts.cumsum(1)
    together = document[:, :, None] == document[:, None, :]
    if not torch.equal(seen, together.tril_() if causal else together):
        return None
    bounds = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=batch * tokens)
    return Plans(prepare_attention(1, batch * tokens, batch * tokens, seen.device, causal=causal, cu_seqlens=bounds))


def _causal(real: Tensor, queries: int) -> Plans | None:
    """None if padding lies between a row's real tokens, where it sees only some of them."""
    shape, earlier = (real.shape[0], queries, real.shape[1], real.device), real.cumsum(1)
    sighted = ~real & (earlier > 0)
    sighted, amid = (F.pad(x, (queries - x.shape[1], 0)) for x in (sighted, sighted & (earlier < earlier[:, -1:])))
    any_sighted, any_amid = torch.stack([sighted.any(), amid.any()]).tolist()
    if any_amid:
        return None
    trailing = prepare_attention(*shape, padding_mask=real, query_padding_mask=sighted) if any_sighted else None
    return Plans(prepare_attention(*shape, causal=True, padding_mask=real), trailing)


def _recover(mask: Tensor) -> Plans | None:
    seen = mask[:, 0]
    (batch, queries, keys), real = seen.shape, seen[:, -1].clone()
    everywhere = real[:, None].expand_as(seen)
    if torch.equal(seen, everywhere):
        return Plans(prepare_attention(batch, queries, keys, seen.device, padding_mask=real))
    if torch.equal(seen, everywhere.tril(keys - queries)):
        return _causal(real, queries)
    return _packed(seen, True) or _packed(seen, False) if queries == keys else None


def _open(mask: Tensor) -> tuple[Tensor, Tensor] | None:
    blind = ~mask.any(3, keepdim=True)
    return (mask | blind, blind.transpose(1, 2)) if blind.any() else None


def _once(read: Callable[[Tensor], _T], mask: Tensor) -> _T:
    version = 0 if mask.is_inference() else mask._version
    if mask not in _known or _known[mask][0] != version:
        _known[mask] = version, {}
    results: dict[Any, _T] = _known[mask][1]
    if read not in results:
        with _disable_current_modes():  # selective checkpointing matches a pass's operators with its second run's
            results[read] = read(mask)
    return results[read]


def _is_boolean(mask: Any, q: Tensor) -> bool:
    return type(mask) is Tensor and mask.dtype is torch.bool and mask.dim() == 4 and mask.device == q.device


def plan_of(mask: Any, q: Tensor, k: Tensor) -> Plans | None:
    """None for any other mask, such as a sliding window's."""
    fits = _is_boolean(mask, q) and mask.shape == (q.shape[0], 1, q.shape[2], k.shape[2])
    return _once(_recover, mask) if fits else None


def without_blind_queries(mask: Any, q: Tensor) -> tuple[Tensor, Tensor] | None:
    """If some queries see no key: a mask under which they see all, and `[batch, queries, 1, 1]`, True for them."""
    return _once(_open, mask) if _is_boolean(mask, q) else None
