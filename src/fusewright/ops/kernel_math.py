"""Scalar functions for Triton kernels. Forward and backward passes call the same ones, so they round alike."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """An activation and its derivative, in float32. The compiler drops whichever is not used."""
    if KIND == "sigmoid":
        value = tl.sigmoid(x)
        slope = value * (1 - value)
    elif KIND == "silu":
        s = tl.sigmoid(x)
        value = x * s
        slope = s + value * (1 - s)
    elif KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u), which does not cancel for negative u.
        square = x * x
        s = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * square))
        value = x * s
        slope = s + value * (1 - s) * (1.5957691216057308 + 0.21406444881780076 * square)
    else:
        tl.static_assert(KIND == "gelu")
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * cdf
        slope = cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return value, slope


@triton.jit
def _decay(x: tl.tensor) -> tl.tensor:
    """e^-|x|, and sign(x) · (1 - e^-|x|), for which a series takes over where the difference cancels."""
    size = tl.abs(x)
    left = tl.exp2(size * -1.4426950408889634)
    ratio = 1 + size * (-1 / 2 + size * (1 / 6 + size * (-1 / 24 + size * (1 / 120))))
    return left, tl.where(size < 0.125, x * ratio, tl.where(x < 0, left - 1, 1 - left))


@triton.jit
def _situ_glu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """Both tanhs and the sigmoid share two exponentials and one division, or arithmetic would limit the kernel."""
    t, gate_rise = _decay(gate * 0.5)
    w, up_rise = _decay(up * 0.08)
    square = t * t
    root = tl.rsqrt((1 + t) * (1 + square) * (1 + w))
    inverse = root * root
    over_t, over_square = inverse * (1 + square) * (1 + w), inverse * (1 + t) * (1 + w)
    over_w = inverse * (1 + t) * (1 + square)
    capped, s = 4 * gate_rise * over_t, tl.where(gate < 0, square, 1.0) * over_square
    slope = 4 * t * over_t * over_t * s + capped * square * over_square * over_square
    value, factor = capped * s, 25 * up_rise * over_w
    return value * factor, slope * factor, value * (4 * w * over_w * over_w)


@triton.jit
def glu(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A gated activation, and its derivatives by gate and by up."""
    if KIND == "situ":
        y, by_gate, by_up = _situ_glu(gate, up)
    else:
        by_up, slope = activate(gate, KIND)
        y, by_gate = by_up * up, slope * up
    return y, by_gate, by_up


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Portable and accurate near 0, where the sigmoid form cancels and the series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def transform_logits(
    raw: tl.tensor, scale: tl.tensor, softcap: tl.tensor, SCALED: tl.constexpr, CAPPED: tl.constexpr
) -> tl.tensor:
    """The logit that the softmax sees, and its derivative."""
    x, slope = raw.to(tl.float32), 1.0
    if CAPPED:
        t = tanh(x * (scale / softcap))
        x, slope = softcap * t, scale * (1 - t * t)
    elif SCALED:
        x, slope = x * scale, scale
    return x, slope


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _scrambled(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def dropped(x: tl.tensor, seeds: tl.tensor, row: tl.tensor, column: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Dropout. Rows and columns get random keys, so two multiplications an element are enough."""
    of_row = _scrambled(row.to(tl.uint32) + tl.load(seeds).to(tl.uint32))
    of_column = _scrambled(column.to(tl.uint32) + tl.load(seeds + 1).to(tl.uint32))
    bits = (of_row ^ of_column) * 0x21F0AAAD
    return tl.where((bits ^ (bits >> 15)) * 0x735A2D97 >= threshold.to(tl.uint32), x, tl.zeros_like(x))


@triton.jit
def peak_bits(x: tl.tensor, other: tl.tensor = None) -> tl.tensor:
    """Each row's largest magnitude in one tile or two, as an integer. In that form a NaN is the largest of all."""
    sizes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if other is not None:
        sizes = tl.maximum(sizes, other.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return tl.max(sizes, 1, keep_dims=True)
