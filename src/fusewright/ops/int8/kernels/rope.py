"""Rotary embedding from int8 to int8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.int8.kernels.rounding import quantize, saturate
from fusewright.ops.int8.reference import RopeOptions
from fusewright.ops.rope.kernels import load_pairs, load_table, store_pairs
from fusewright.runtime.launch import Kernel, ceil_div, next_power_of_2

_TOKENS, _HEADS, _WARPS = 2, 32, 2
"""The tile for heads of 128."""


@Kernel
@triton.jit(do_not_specialize=["rows", "tokens"])
def int8_rotate(
    X: tl.tensor, OUT: tl.tensor, COS: tl.tensor, SIN: tl.tensor, X_SCALE: tl.tensor, OUT_SCALE: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor, x_b: tl.tensor, x_h: tl.tensor, x_t: tl.tensor, table_b: tl.tensor,
    COUNT: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr,
    INTERLEAVED: tl.constexpr, HALF_TABLES: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates TOKENS tokens of HEADS heads of `[B, COUNT, T, SIZE]`: one byte read and one written for each element.

    At two bytes an element arithmetic is scarce, so the scales go into the tables, which all heads share.
    """
    GROUPS: tl.constexpr = (COUNT + HEADS - 1) // HEADS
    row = (tl.program_id(0) // GROUPS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    b = row // tokens
    t = row - b * tokens
    live = row < rows
    x_scale, out_scale = tl.load(X_SCALE).to(tl.float32), tl.load(OUT_SCALE).to(tl.float32)
    ratio = tl.div_rn(x_scale, out_scale)
    cos1, cos2 = load_table(COS + b * table_b + t * WIDTH, live, PAIRS, BLOCK, INTERLEAVED, HALF_TABLES)
    sin1, sin2 = load_table(SIN + b * table_b + t * WIDTH, live, PAIRS, BLOCK, INTERLEAVED, HALF_TABLES)
    cos1, cos2, sin1, sin2 = cos1 * ratio, cos2 * ratio, sin1 * ratio, sin2 * ratio

    head = (tl.program_id(0) % GROUPS).to(tl.int64) * HEADS + tl.arange(0, HEADS)[None, :, None]
    mask = live & (head < COUNT)
    source, target = X + b * x_b + t * x_t + head * x_h, OUT + ((b * COUNT + head) * tokens + t) * SIZE
    x1, x2 = load_pairs(source, mask, PAIRS, BLOCK, INTERLEAVED)
    y1, y2 = saturate(x1 * cos1 - x2 * sin1), saturate(x2 * cos2 + x1 * sin2)
    store_pairs(target, y1, y2, mask, PAIRS, BLOCK, INTERLEAVED)
    if SIZE > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, REST)[None, None, :]
        kept = tl.load(source + rest, mask & (rest < SIZE)).to(tl.float32)
        tl.store(target + rest, quantize(kept * x_scale, out_scale), mask & (rest < SIZE))


def rope(options: RopeOptions, x: Tensor, cos: Tensor, sin: Tensor, x_scale: Tensor, out_scale: Tensor) -> list[Tensor]:
    out = torch.empty(x.shape, dtype=torch.int8, device=x.device)
    if out.numel():
        (batch, heads, tokens, size), width = x.shape, cos.shape[-1]
        x, cos, sin = x if x.stride(3) == 1 else x.contiguous(), cos.contiguous(), sin.contiguous()
        pairs = width if options.half_tables else width // 2
        block = next_power_of_2(pairs)
        head_rows = max(1, _TOKENS * _HEADS * 128 // next_power_of_2(size))
        tile_heads = min(_HEADS, next_power_of_2(heads), head_rows)
        tile_tokens = head_rows // tile_heads
        launch = int8_rotate.configure(
            _WARPS, COUNT=heads, SIZE=size, PAIRS=pairs, WIDTH=width, TOKENS=tile_tokens, HEADS=tile_heads, BLOCK=block,
            REST=next_power_of_2(size - 2 * pairs), INTERLEAVED=options.interleaved, HALF_TABLES=options.half_tables,
        )  # fmt: skip
        table_b = tokens * width if cos.dim() == 3 and cos.shape[0] > 1 else 0
        scalars = batch * tokens, tokens, *x.stride()[:3], table_b
        programs = ceil_div(batch * tokens, tile_tokens) * ceil_div(heads, tile_heads)
        launch(programs, x, out, cos, sin, x_scale, out_scale, *scalars)
    return [out]
