"""The half-split rotation's cos and sin in one launch. It serves `patch`, and is not public."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.launch import Kernel, ceil_div

_BLOCK = 512


@Kernel
@triton.jit(do_not_specialize=["angles"])
def rope_tables(
    COS: tl.tensor, SIN: tl.tensor, POSITIONS: tl.tensor, FREQUENCIES: tl.tensor, angles: tl.tensor, scale: tl.float32,
    PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token, pair, mask = at // PAIRS, at % PAIRS, at < angles
    angle = tl.load(POSITIONS + token, mask, 0).to(tl.float32) * tl.load(FREQUENCIES + pair).to(tl.float32)
    cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale
    for half in tl.static_range(2):
        place = (2 * token + half) * PAIRS + pair
        tl.store(COS + place, cos, mask)
        tl.store(SIN + place, sin, mask)


def tables(positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`[*positions.shape, 2 * pairs]`, computed in float32 and rounded once."""
    pairs = frequencies.shape[0]
    cos, angles = positions.new_empty((*positions.shape, 2 * pairs), dtype=dtype), positions.numel() * pairs
    sin, launch = torch.empty_like(cos), rope_tables.configure(4, PAIRS=pairs, BLOCK=_BLOCK)
    launch(ceil_div(angles, _BLOCK), cos, sin, positions.contiguous(), frequencies.contiguous(), angles, scale)
    return cos, sin
