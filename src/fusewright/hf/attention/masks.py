"""Reads the whole mask that transformers makes, once for all layers. Nothing depends on how the model built it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.hf.recipe import is_plain
from fusewright.ops.attention import bounds
from fusewright.ops.attention.pattern import Pattern
from fusewright.ops.attention.plan import AttentionPlan
from fusewright.runtime.triton_support import triton_refusal

_T = TypeVar("_T")
_known = WeakIdKeyDictionary()


class Runs(NamedTuple):
    plan: AttentionPlan
    blind: Tensor | None
    """`[batch, up to the last such query, 1, 1]`, True for the queries that see no key."""


def as_booleans(mask: Tensor) -> Tensor | None:
    """Eager attention's masks are floats to add. None if they do more than hide keys."""
    if mask.dtype is torch.bool:
        return mask
    seen = mask == 0
    return seen if not mask.requires_grad and (seen | (mask <= torch.finfo(mask.dtype).min)).all() else None


def _extents(seen: Tensor) -> Any:
    """Each query's first key, its last, and their count."""
    if triton_refusal(marks := seen.view(torch.uint8)) is None:
        from fusewright.ops.attention.mask_kernel import extents

        return extents(seen).view(3, *seen.shape[:2]).long()
    return marks.argmax(2), seen.shape[2] - 1 - marks.flip(2).argmax(2), marks.sum(2, dtype=torch.int32).long()


def _runs(mask: Tensor, batch: int) -> Runs | None:
    if (seen := as_booleans(mask)) is None:
        return None
    (first, last, count), (_, _, queries, keys) = _extents(seen[:, 0]), seen.shape
    blind, starts = count == 0, keys * torch.arange(len(seen), device=seen.device)[:, None]
    first = first.masked_fill(blind, 0)
    are_ordered = bounds.are_ordered((starts + first).flatten(), (starts + first + count).flatten(), len(seen) * keys)
    are_runs = (blind | (last + 1 - first == count)).all() & are_ordered
    end = (blind * torch.arange(1, queries + 1, device=seen.device)).max()
    is_right, end = torch.stack([are_runs.long(), end]).tolist()
    pattern = Pattern((batch, queries, keys), seen.device, False, None)
    pattern.given = first, first + count
    return Runs(AttentionPlan(pattern), blind[:, :end, None, None] if end else None) if is_right else None


def _open(mask: Tensor) -> tuple[Tensor, Tensor] | None:
    blind = ~mask.any(3, keepdim=True)
    return (mask | blind, blind.transpose(1, 2)) if blind.any() else None


def _once(read: Callable[..., _T], mask: Tensor, *args: Any) -> _T:
    version = 0 if mask.is_inference() else mask._version
    if mask not in _known or _known[mask][0] != version:
        _known[mask] = version, {}
    results: dict[Any, _T] = _known[mask][1]
    if (read, args) not in results:
        # Selective checkpointing matches a pass's operators with its second run's.
        with _disable_current_modes(), torch.inference_mode(False):
            results[read, args] = read(mask, *args)
    return results[read, args]


def is_whole(mask: Any, like: Tensor) -> bool:
    is_known = is_plain(mask) or (type(mask) is Tensor and mask.dtype is torch.bool)
    return is_known and mask.dim() == 4 and mask.device == like.device


def runs_of(mask: Any, q: Tensor, k: Tensor) -> Runs | None:
    """None unless each query sees one run of keys, and those move only forward."""
    fits = is_whole(mask, q) and len(mask) in (1, len(q)) and mask.shape[1:] == (1, q.shape[2], k.shape[2])
    return _once(_runs, mask, len(q)) if fits and mask.numel() else None


def without_blind_queries(mask: Any, q: Tensor) -> tuple[Tensor, Tensor] | None:
    """If some queries see no key: a mask under which they see all, and `[batch, queries, 1, 1]`, True for them."""
    return _once(_open, mask) if is_whole(mask, q) and mask.dtype is torch.bool else None
