"""Rotary embedding in plain PyTorch: its definition, and the backend of last resort."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.ops.norm.reference import NormOptions, norm


class RopeOptions(NamedTuple):
    interleaved: bool
    half_tables: bool
    q_dtype: torch.dtype
    k_dtype: torch.dtype


class NormRopeOptions(NamedTuple):
    eps: float
    offset: float
    cast_before_weight: bool
    out_dtype: torch.dtype


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    if width < x.shape[-1]:
        x, rest = x.split([width, x.shape[-1] - width], dim=-1)
        return torch.cat([_rotate(x, cos, sin, interleaved), rest], dim=-1)
    if interleaved:
        first, second = x.unflatten(-1, (width // 2, 2)).unbind(-1)
        turned = torch.stack([-second, first], dim=-1).flatten(-2)
    else:
        first, second = x.split([width // 2, width // 2], dim=-1)
        turned = torch.cat([-second, first], dim=-1)
    return torch.addcmul(x * cos, turned, sin)


def rope(options: RopeOptions, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Returns `(q, k)` rotated, or `(q,)` when there is no k."""
    if options.half_tables:
        cos, sin = (t.repeat_interleave(2, -1) if options.interleaved else torch.cat([t, t], -1) for t in (cos, sin))
    cos, sin = cos.unsqueeze(-3), sin.unsqueeze(-3)
    q = _rotate(q, cos, sin, options.interleaved).to(options.q_dtype)
    return (q,) if k is None else (q, _rotate(k, cos, sin, options.interleaved).to(options.k_dtype))


def norm_rope(
    options: NormRopeOptions, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    scaling = NormOptions(options.eps, options.out_dtype, False, options.offset, options.cast_before_weight)
    normed = (norm(scaling, x, None, None, weight, None)[0] for x, weight in ((q, q_weight), (k, k_weight)))
    return tuple([_rotate(x, cos[:, :, None], sin[:, :, None], False).to(options.out_dtype) for x in normed])
