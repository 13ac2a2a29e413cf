"""Quantisation inside a kernel. It gives the bits that reference.py does."""

import triton
import triton.language as tl

from fusewright.runtime import settings

_FUSED_MULTIPLY_ADD = tl.constexpr(not settings.current.interpret)


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 · 2²³ rounds to an integer, ties to even, and leaves its two's complement in the lowest bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    return _nearest(tl.minimum(tl.maximum(x, -128.0), 127.0))


@triton.jit
def quantize(x: tl.tensor, scale: tl.tensor, OWN_SCALE: tl.constexpr = False) -> tl.tensor:
    """clamp(round(x / scale), -128, 127) as int8, and 0 for NaN. With its OWN_SCALE, x is known to be in range."""
    if _FUSED_MULTIPLY_ADD:
        # One correction makes the product with the reciprocal round as a division would, in a third of the time.
        inverse = tl.div_rn(1.0, scale)
        rough = x * inverse
        ratio = tl.fma(tl.fma(rough, -scale, x), inverse, rough)
        if not OWN_SCALE:
            ratio = tl.where(tl.abs(rough) < 256, ratio, rough)
    else:
        ratio = x / scale
    if OWN_SCALE:
        values = _nearest(tl.where(scale < float("inf"), ratio, 0.0))
    else:
        values = saturate(tl.where(ratio == ratio, ratio, 0.0))
    return values


@triton.jit
def scale_of(bits: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.maximum(bits, 0x3727C5AC).to(tl.float32, bitcast=True), 127.0)  # the bits of 1e-5
