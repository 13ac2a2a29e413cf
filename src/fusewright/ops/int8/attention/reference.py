"""Both ops in plain PyTorch: their definition, and the backend of last resort."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common import without_autocast
from fusewright.ops.int8.reference import quantize, row_scales


class AttentionOptions(NamedTuple):
    scale: float
    causal: bool
    out_dtype: torch.dtype


def _real(values: Tensor, scale: Tensor | None) -> Tensor:
    return values.float() if scale is None else values * scale.float()[..., None]


def attention(
    options: AttentionOptions,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    out_scale: Tensor | None,
    mask: Tensor | None,
    starts: Tensor | None,
    lengths: Tensor | None,
) -> list[Tensor]:
    """Scales of k and v are `[batch, heads, keys]`, or None for floats. The mask has four dimensions."""
    (tokens, keys), device = (q.shape[2], k.shape[2]), q.device
    if not (keys and q.numel()):
        return [q.new_zeros((*q.shape[:3], v.shape[3]), dtype=options.out_dtype)]
    q, k, v = _real(q, q_scale), _real(k, k_scale), _real(v, v_scale)
    ragged = starts is not None or lengths is not None
    square = options.causal and tokens == keys and mask is None and not ragged
    if ragged or (options.causal and tokens > 1 and not square):
        key = torch.arange(keys, device=device)
        end = keys if lengths is None else lengths.clamp(0, keys).view(-1, 1, 1, 1)
        seen = (key < end) & (key >= (0 if starts is None else starts.view(-1, 1, 1, 1)))
        if ragged:  # unused slots may hold anything
            k, v = (torch.where(seen.mT, x, 0) for x in (k, v))
        if options.causal:
            seen = seen & (key <= end - tokens + torch.arange(tokens, device=device)[:, None])
        mask = seen if mask is None else mask & seen if mask.dtype is torch.bool else mask.where(seen, -torch.inf)
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    with without_autocast(q):
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=square, scale=options.scale, enable_gqa=True)
    return [y.to(options.out_dtype) if out_scale is None else quantize(y, out_scale)]


def append(
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
    position: Tensor | None,
) -> None:
    slots = torch.arange(k.shape[2], device=k.device)
    slots = slots if position is None else slots + position
    for new, stored, scales in ((k, keys, key_scales), (v, values, value_scales)):
        if scales is not None:
            scale = row_scales(new)
            scales.index_copy_(2, slots, scale.view(new.shape[:3]))
            new = quantize(new, scale)
        stored.index_copy_(2, slots, new.to(stored.dtype))
