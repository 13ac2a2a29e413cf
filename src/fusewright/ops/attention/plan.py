"""`prepare_attention`: checks the masks, and describes them once for every layer."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusewright.ops import packing
from fusewright.ops.attention.pattern import Pattern
from fusewright.ops.common import FLOATS
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import is_watched


class AttentionPlan:
    """What `prepare_attention` returns. It keeps what it derives from the masks, so do not change them afterwards."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern


def _check_tensor(name: str, tensor: Any, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but the attention is on {device}; move them to one device")


def _checked_padding(name: str, real: Any, batch: int, tokens: int, device: torch.device) -> Tensor | None:
    if real is None:
        return None
    _check_tensor(name, real, device)
    if real.is_floating_point():
        raise TypeError(f"{name} has dtype {real.dtype}; pass booleans or integers, with 0 for padding")
    if real.shape != (batch, tokens):
        raise ValueError(f"{name} has shape {tuple(real.shape)}; it must be [batch, tokens], here ({batch}, {tokens})")
    return real != 0  # type: ignore[no-any-return]


def _checked_boundaries(label: str, given: Tensor, name: str, shape: tuple[int, int], device: torch.device) -> Tensor:
    packing.count_sequences(given, name, torch.empty(*shape, 0, device=device), check_values=False, label=label)
    return packing.check_bounds(given, shape[1], label)


@torch.enable_grad()  # a plan may be made under no_grad, and used in training
def _checked_mask(mask: Any, shape: tuple[int, int, int], device: torch.device) -> Tensor:
    _check_tensor("mask", mask, device)
    if mask.dtype is not torch.bool and mask.dtype not in FLOATS:
        raise TypeError(f"mask has dtype {mask.dtype}; pass booleans, True where a key is seen, or floats to add")
    full = mask[(None,) * max(0, 4 - mask.dim())]
    sizes = full.shape[0], *full.shape[2:]
    if full.dim() > 4 or any(size != 1 and size != wanted for size, wanted in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; it must broadcast to [{shape[0]}, heads, {shape[1]}, {shape[2]}]"
        )
    return full.expand(-1, -1, -1, shape[2])  # type: ignore[no-any-return]


def prepare_attention(
    batch: int,
    queries: int,
    keys: int,
    device: torch.device | str,
    *,
    causal: bool = False,
    padding_mask: Tensor | None = None,
    query_padding_mask: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    key_cu_seqlens: Tensor | None = None,
) -> AttentionPlan:
    """Prepares `attention`'s masks once, for every layer with this many sequences, queries and keys.

    With a `padding_mask` it waits for the device once. Compiled or captured code does not, and copies the keys into
    order instead. Layers with different windows can share a plan.
    """
    device, shape = torch.empty(0, device=device).device, (batch, queries, keys)
    pattern = Pattern(shape, device, bool(causal), None if mask is None else _checked_mask(mask, shape, device))
    real_queries = _checked_padding("query_padding_mask", query_padding_mask, batch, queries, device)
    real_keys = _checked_padding("padding_mask", padding_mask, batch, keys, device)
    padded = real_queries is not None or real_keys is not None
    if cu_seqlens is None:
        if key_cu_seqlens is not None:
            raise ValueError("key_cu_seqlens is given without cu_seqlens; pass the queries' boundaries too")
        if padded:
            pattern.pad(real_queries, real_keys, bool(causal))
        return AttentionPlan(pattern)
    if padded:
        raise ValueError("cu_seqlens is given with a padding mask; tokens outside its boundaries are the padding")
    if key_cu_seqlens is None and queries != keys:
        raise ValueError(f"there are {queries} queries and {keys} keys; pass key_cu_seqlens too")
    own = _checked_boundaries("cu_seqlens", cu_seqlens, "q", (batch, queries), device)
    other = own
    if key_cu_seqlens is not None:
        other = _checked_boundaries("key_cu_seqlens", key_cu_seqlens, "k", (batch, keys), device)
    if own.shape[0] != other.shape[0]:
        raise ValueError(f"cu_seqlens has {own.shape[0] - 1} sequences, but key_cu_seqlens has {other.shape[0] - 1}")
    pattern.packed = own, other
    return AttentionPlan(pattern)


@lru_cache(8)
def _kept(shape: tuple[int, int, int], device: torch.device, causal: bool, stream: int) -> AttentionPlan:
    return prepare_attention(*shape, device, causal=causal)


def plan_for(q: Tensor, shape: tuple[int, int, int], causal: bool, masks: dict[str, Any]) -> AttentionPlan:
    """For a call without one. That of whole rows is kept, since its bounds take longer than a short window."""
    if q.is_cuda and may_wait(q) and shape[1] == shape[2] and all([mask is None for mask in masks.values()]):
        if type(q) is Tensor and not is_watched():
            return _kept(shape, q.device, bool(causal), torch.cuda.current_stream(q.device).cuda_stream)
    return prepare_attention(*shape, q.device, causal=causal, **masks)
