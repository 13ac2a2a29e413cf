"""The stored forms, and their products in plain PyTorch. A weight's dtype says which form it has.

| dtype | shape | element (n, k) | scales |
| int32 | `[out, in / 8]` | bits `4 * (k % 8)` on of word `k // 8`, less 8 | `[out, groups]` |
| uint8 | `[out, in]` | the bits of an E4M3 number | `[out, 1]` |
| int8 | `[out, in]` | itself | `[out, 1]` |
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.api import swiglu
from fusewright.ops.fp8.products import E4M3
from fusewright.ops.fp8.reference import as_rounded
from fusewright.ops.norm.api import rms_norm

_BLOCK = 2**20
"""Weights that are floats at a time. So few stay in a CPU's cache."""


class NarrowOptions(NamedTuple):
    dtype: torch.dtype
    before: str = ""
    eps: float = 0.0
    offset: float = 0.0


class Before(NamedTuple):
    """What becomes of x first: "rms_norm" with `other` as its weight, or "swiglu" with `other` as up."""

    kind: str
    other: Tensor | None
    eps: float = 0.0
    offset: float = 0.0


def input_of(options: NarrowOptions, x: Tensor, other: Tensor | None) -> Tensor:
    if options.before == "rms_norm":
        return rms_norm(x, other, eps=options.eps, offset=options.offset, out_dtype=x.dtype)
    return swiglu(x, other) if options.before else x


def width_of(weight: Tensor) -> int:
    return weight.shape[1] * (8 if weight.dtype is torch.int32 else 1)


def stored(levels: Tensor, dtype: torch.dtype) -> Tensor:
    """From floats that the form holds exactly."""
    if dtype is not torch.int32:
        return levels.to(torch.int8) if dtype is torch.int8 else levels.to(E4M3).view(torch.uint8)
    nibbles = (levels + 8).to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def floats(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if weight.dtype is torch.int32:
        pairs = weight.view(torch.uint8)
        levels = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).float().sub_(8)
    else:
        levels = (weight if weight.dtype is torch.int8 else weight.view(E4M3)).float()
    return levels.unflatten(1, (scales.shape[1], -1)).mul_(scales[:, :, None]).flatten(1).to(dtype)


def linear(options: NarrowOptions, x: Tensor, weight: Tensor, scales: Tensor, bias: Any, other: Any) -> list[Tensor]:
    x = input_of(options, x, other)
    wide = x.dtype if x.is_cuda and weight.dtype is torch.int32 else torch.float32
    rows = as_rounded(x.float()) if weight.dtype is torch.uint8 and x.numel() else x.to(wide)
    step = max(1, _BLOCK * (1 if x.is_cpu else 64) // x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        parts = [
            F.linear(rows, floats(*part, wide)) for part in zip(weight.split(step), scales.split(step), strict=True)
        ]
    y = torch.cat(parts, -1)
    return [(y if bias is None else y + bias).to(options.dtype)]
