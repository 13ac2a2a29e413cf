"""What happens to a block of logits in registers, whether it was read from memory or has just left a product."""

import triton
import triton.language as tl

from fusewright.ops.head import transform
from fusewright.ops.kernel_math import exp, transform_logits

LOW = tl.constexpr(transform.LOW)


@triton.jit
def floored(z: tl.tensor) -> tl.tensor:
    """Unlike `tl.maximum`, it keeps NaN."""
    return tl.where(z < LOW, LOW, z)


@triton.jit
def _weighted(values: tl.tensor, CLASS_WEIGHT: tl.tensor, col: tl.tensor, width: tl.tensor) -> tl.tensor:
    if CLASS_WEIGHT is not None:
        values = values * tl.load(CLASS_WEIGHT + col, col < width, 0.0)
    return values


@triton.jit
def summarise(
    raw: tl.tensor, rest: tl.tensor, row: tl.tensor, left: tl.tensor, CLASS_WEIGHT: tl.tensor, PARTS: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    SCALED: tl.constexpr, CAPPED: tl.constexpr, ENTROPY: tl.constexpr, TOTAL: tl.constexpr, TOP1: tl.constexpr,
    FINITE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the block's peak, mass, moment, total and top-1 over `rest` to PARTS, `[blocks across, 5, tokens]`."""
    COLS: tl.constexpr = raw.shape[1]
    col, live = tl.arange(0, COLS)[None, :], row < tokens
    out = PARTS + (left // COLS).to(tl.int64) * 5 * tokens + row
    z, _ = transform_logits(raw, scale, softcap, SCALED, CAPPED)
    if TOTAL:
        tl.store(out + 3 * tokens, tl.sum(_weighted(tl.where(rest, z, 0.0), CLASS_WEIGHT, left + col, width), 1), live)
    z = tl.where(rest, z if FINITE else floored(z), LOW)
    peak = tl.max(z, 1)
    tl.store(out, peak, live)
    d = z - peak[:, None]
    if TOP1:
        tl.store(out + 4 * tokens, tl.min(tl.where(d == 0, col, COLS), 1).to(tl.float32), live)
    e = exp(d)
    tl.store(out + tokens, tl.sum(e, 1), live)
    if ENTROPY:
        tl.store(out + 2 * tokens, tl.sum(e * d, 1), live)


@triton.jit
def gradient(
    raw: tl.tensor, at: tl.tensor, live: tl.tensor, col: tl.tensor, CLASS_WEIGHT: tl.tensor,
    PEAK: tl.tensor, BASE: tl.tensor, PULL: tl.tensor, SPREAD: tl.tensor,
    width: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    SCALED: tl.constexpr, CAPPED: tl.constexpr, ENTROPY: tl.constexpr, TOTAL: tl.constexpr, FINITE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`Upstream`'s formula. It is junk in the picked columns."""
    z, slope = transform_logits(raw, scale, softcap, SCALED, CAPPED)
    d = z - tl.load(PEAK + at, live, 0.0)[:, None]
    factor = tl.load(BASE + at, live, 0.0)[:, None]
    if ENTROPY:
        factor = factor - tl.load(PULL + at, live, 0.0)[:, None] * (d if FINITE else floored(d))
    grad = exp(d) * factor
    if TOTAL:
        grad += _weighted(tl.load(SPREAD + at, live, 0.0)[:, None], CLASS_WEIGHT, col, width)
    return grad * slope
