"""`clamped_swiglu` in plain PyTorch: its definition, and the backend of last resort.

Every backend returns the stored result, the largest magnitude and the checksum. The last two are junk unless asked for.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.clamped.gating import Gating, gated
from fusewright.ops.common import compute_dtype

RUN = 128
"""The outputs of a row that share a checksum's XOR."""


class Format(NamedTuple):
    largest: float
    overflow: float
    """The least magnitude that does not round to `largest` or less."""
    has_infinity: bool


FORMATS = {
    torch.float8_e4m3fn: Format(448.0, 464.00004, False),
    torch.float8_e4m3fnuz: Format(240.0, 248.0, False),
    torch.float8_e5m2: Format(57344.0, 61440.0, True),
    torch.float16: Format(65472.0, 65520.0, True),
}


class ClampedOptions(NamedTuple):
    alpha: float
    limit: float
    """0 for none."""
    out_dtype: torch.dtype
    saturate: bool
    absmax: bool
    checksum: bool


def _checksum(y: Tensor) -> Tensor:
    runs = -(-y.shape[1] // RUN)
    bits = F.pad(y.float().contiguous().view(torch.int32), (0, runs * RUN - y.shape[1])).view(y.shape[0], runs, RUN)
    while bits.shape[2] > 1:
        bits = torch.bitwise_xor(*bits.chunk(2, 2))
    return bits.sum().int()


def clamped_swiglu(
    options: ClampedOptions, x: Tensor, input_scale: Tensor | None, expected_scale: Tensor | None, live: Tensor | None
) -> tuple[Tensor, ...]:
    """x is `[rows, 2 * width]`, and the others have one element."""
    x = x.to(compute_dtype(x.dtype))
    if live is not None:
        x = torch.where(torch.arange(x.shape[0], device=x.device)[:, None] < live, x, 0)
    y = gated(
        Gating("silu", "interleaved", options.alpha, options.limit, 1.0), x if input_scale is None else x * input_scale
    )
    absmax = y.detach().abs().amax().float() if options.absmax and y.numel() else y.new_zeros((), dtype=torch.float32)
    checksum = _checksum(y.detach()) if options.checksum else y.new_zeros((), dtype=torch.int32)
    y = y if expected_scale is None else y / expected_scale
    if options.saturate:
        y = y.clamp(-FORMATS[options.out_dtype].largest, FORMATS[options.out_dtype].largest)
    elif options.out_dtype.itemsize == 1 and not FORMATS[options.out_dtype].has_infinity:
        y = y.masked_fill(y.abs() >= FORMATS[options.out_dtype].overflow, torch.nan)  # some casts would saturate
    return y.to(options.out_dtype), absmax, checksum
