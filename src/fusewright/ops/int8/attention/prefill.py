"""The native backend, for many queries, each tile of which would convert every key again.

Keys and values become floats once, with their scales, and attention's own kernel takes them. bfloat16 would round them
too coarsely. So they are float16 multiples of a unit, a power of two that follows the largest scale of a sequence's
head. A token keeps its accuracy if its scale is within 2^21 of that.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.attention import extensions
from fusewright.ops.attention.plan import plan_for
from fusewright.ops.fp8.kernel_math import power_of_two
from fusewright.ops.int8.attention.reference import AttentionOptions
from fusewright.runtime.launch import Kernel, ceil_div

_PROGRAMS, _MOST_PARTS, _TILE, _SCALES = 1024, 64, 8192, 2048
"""Each part of a head reads all its scales, so there are only as many as fill the GPU."""


@triton.jit
def _expand(
    VALUES: tl.tensor, SCALES: tl.tensor, OUT: tl.tensor, UNIT: tl.tensor, keys: tl.tensor, stride: tl.tensor,
    scale_stride: tl.tensor, part: tl.tensor, parts: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    peaks = tl.zeros([BLOCK], tl.int32)
    for start in range(0, keys, BLOCK):
        each = start + tl.arange(0, BLOCK).to(tl.int64)
        scales = tl.load(SCALES + each * scale_stride, each < keys, 0.0).to(tl.float32)
        exponents = scales.to(tl.int32, bitcast=True) >> 23 & 255
        peaks = tl.maximum(peaks, tl.where(exponents < 255, exponents, 0))
    exponent = tl.maximum(tl.max(peaks), 8) - 134  # 128 times the largest scale is under 2^15 units
    if part == 0:
        tl.store(UNIT, power_of_two(exponent))
    for top in range(part * ROWS, keys, parts * ROWS):
        key, col = top + tl.arange(0, ROWS)[:, None].to(tl.int64), tl.arange(0, SIZE)[None, :]
        factors = tl.load(SCALES + key * scale_stride, key < keys, 0.0).to(tl.float32) * power_of_two(-exponent)
        values = tl.load(VALUES + key * stride + col, key < keys, 0).to(tl.float32)
        tl.store(OUT + key * HEADS * SIZE + col, values * factors, key < keys)


@Kernel
@triton.jit(do_not_specialize="keys parts ks_b ks_h ks_s vs_b vs_h vs_s".split())
def int8_cache_expand(
    K: tl.tensor, V: tl.tensor, K_SCALE: tl.tensor, V_SCALE: tl.tensor, K_OUT: tl.tensor, V_OUT: tl.tensor,
    UNITS: tl.tensor, keys: tl.tensor, parts: tl.tensor, k_b: tl.tensor, k_h: tl.tensor, k_s: tl.tensor,
    v_b: tl.tensor, v_h: tl.tensor, v_s: tl.tensor, ks_b: tl.tensor, ks_h: tl.tensor, ks_s: tl.tensor,
    vs_b: tl.tensor, vs_h: tl.tensor, vs_s: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A part of one head's keys, or values, goes to `[tokens, HEADS, SIZE]`: one byte read and two written."""
    unit, part = tl.program_id(0).to(tl.int64) // parts, tl.program_id(0) % parts
    b, h = unit // 2 // HEADS, unit // 2 % HEADS
    at = (b * keys * HEADS + h) * SIZE
    if unit % 2 == 0:
        k, scales = K + b * k_b + h * k_h, K_SCALE + b * ks_b + h * ks_h
        _expand(k, scales, K_OUT + at, UNITS + unit, keys, k_s, ks_s, part, parts, HEADS, SIZE, ROWS, BLOCK)
    else:
        v, value_scales = V + b * v_b + h * v_h, V_SCALE + b * vs_b + h * vs_h
        _expand(v, value_scales, V_OUT + at, UNITS + unit, keys, v_s, vs_s, part, parts, HEADS, SIZE, ROWS, BLOCK)


def expanded(k: Tensor, v: Tensor, k_scale: Tensor, v_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Flat keys and values, and `[batch, heads, 2]` of their units."""
    batch, heads, keys, size = k.shape
    floats, rows = k.new_empty((2, batch * keys, heads, size), dtype=torch.float16).unbind(0), _TILE // size
    units = k.new_empty((batch, heads, 2), dtype=torch.float32)
    parts = min(ceil_div(_PROGRAMS, units.numel()), _MOST_PARTS, ceil_div(keys, rows))
    strides = [stride for x in (k, v, k_scale, v_scale) for stride in x.stride()[:3]]
    launch = int8_cache_expand.configure(4, HEADS=heads, SIZE=size, ROWS=rows, BLOCK=_SCALES)
    launch(units.numel() * parts, k, v, k_scale, v_scale, *floats, units, keys, parts, *strides)
    return floats[0], floats[1], units


def attention(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    (batch, heads, tokens, size), (keys, values, units) = q.shape, expanded(k, v, *others[1:3])
    bounds = plan_for(q, (batch, tokens, k.shape[2]), options.causal, {})._pattern.intervals().bounds
    flat = q.transpose(1, 2).reshape(-1, heads, size).contiguous()
    flat = flat.clone() if flat.data_ptr() % 16 else flat
    out = torch.empty_like(flat)
    extensions.CUDA.load().forward.default(flat, keys, values, bounds, None, options.scale, out, None, units)
    return [out.view(batch, tokens, heads, size).transpose(1, 2)]
