"""Quantisation inside a kernel. It gives the bits that reference.py does."""

import triton
import triton.language as tl

from fusewright.runtime import settings

_FUSED_MULTIPLY_ADD = tl.constexpr(not settings.current.interpret)


@triton.jit
def quantize(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """clamp(round(x / scale), -128, 127) as int8, with ties to even and 0 for NaN."""
    if _FUSED_MULTIPLY_ADD:
        # One correction makes the product with the reciprocal round as a division would, in a third of the time.
        inverse = tl.div_rn(1.0, scale)
        rough = x * inverse
        ratio = tl.where(tl.abs(rough) < 256, tl.fma(tl.fma(-rough, scale, x), inverse, rough), rough)
    else:
        ratio = x / scale
    ratio = tl.where(ratio == ratio, tl.minimum(tl.maximum(ratio, -128.0), 127.0), 0.0)
    # Adding 1.5 · 2²³ rounds to an integer, and leaves its two's complement in the lowest bits.
    return (ratio + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def absmax_bits(x: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude as float32's bits, among which NaN is the largest, so that it reaches the result."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)


@triton.jit
def scale_of(bits: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.maximum(bits, 0x3727C5AC).to(tl.float32, bitcast=True), 127.0)  # the bits of 1e-5
