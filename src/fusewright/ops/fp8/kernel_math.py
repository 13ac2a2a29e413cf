"""How a kernel that holds whole rows rounds them to E4M3."""

import triton
import triton.language as tl


@triton.jit
def peak_bits(x: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude, as an integer. In that form a NaN is the largest of all."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def store_scales(SCALES: tl.tensor, peak: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """It gives their reciprocals. 448 is 1.75 · 2^8, so a larger fraction carries into the exponent."""
    is_finite = peak < 0x7F800000
    exponent = tl.maximum(((tl.minimum(peak, 0x7F800000) + 0x1FFFFF) >> 23) - 135, -126)
    tl.store(SCALES, tl.where(is_finite, power_of_two(exponent), float("nan")), mask)
    return tl.where(is_finite, power_of_two(-exponent), float("nan"))
