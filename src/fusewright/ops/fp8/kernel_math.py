"""How a kernel that holds whole rows rounds them to E4M3."""

import triton
import triton.language as tl


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_power(factor: tl.tensor) -> tl.tensor:
    """A significand from 1 to 2 with its sign, and a power of two. Zero is 1 times 0.

    Values round alike with the significand and with the factor, and it can always be divided out again.
    """
    bits = factor.to(tl.int32, bitcast=True)
    significand = (bits & ~0x7F800000 | 0x3F800000).to(tl.float32, bitcast=True)
    power = bits & 0x7F800000
    return significand, tl.where(power < 0x7F800000, power.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def scales_of(peak: tl.tensor) -> tl.tensor:
    """And their reciprocals. 448 is 1.75 · 2^8, so a larger fraction carries into the exponent."""
    is_finite = peak < 0x7F800000
    exponent = tl.maximum(((tl.minimum(peak, 0x7F800000) + 0x1FFFFF) >> 23) - 135, -126)
    scales = tl.where(is_finite, power_of_two(exponent), float("nan"))
    return scales, tl.where(is_finite, power_of_two(-exponent), float("nan"))


@triton.jit
def store_scales(SCALES: tl.tensor, peak: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """It gives their reciprocals."""
    scales, reciprocals = scales_of(peak)
    tl.store(SCALES, scales, mask)
    return reciprocals
