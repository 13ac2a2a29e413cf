"""The native backend, for many queries, each tile of which would convert every key again.

Keys and values become floats once, for attention's own kernel. They stay whole numbers, which bfloat16 holds exactly.
The keys' scales go onto the logits, and the values' onto the weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.attention import extensions
from fusewright.ops.attention.plan import plan_for
from fusewright.ops.int8.attention.reference import AttentionOptions
from fusewright.runtime.launch import Kernel, ceil_div

_SPARE = 64
"""Scales after each head's last, which the kernel reads and hides."""


@Kernel
@triton.jit(do_not_specialize="keys spaced ks_b ks_h ks_s vs_b vs_h vs_s".split())
def int8_cache_expand(
    K: tl.tensor, V: tl.tensor, K_SCALE: tl.tensor, V_SCALE: tl.tensor, K_OUT: tl.tensor, V_OUT: tl.tensor,
    SCALES: tl.tensor, keys: tl.tensor, spaced: tl.tensor, k_b: tl.tensor, k_h: tl.tensor, k_s: tl.tensor,
    v_b: tl.tensor, v_h: tl.tensor, v_s: tl.tensor, ks_b: tl.tensor, ks_h: tl.tensor, ks_s: tl.tensor,
    vs_b: tl.tensor, vs_h: tl.tensor, vs_s: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS keys and values of one head go to `[tokens, HEADS, SIZE]`, and their scales to rows `spaced` apart."""
    tiles, program = tl.cdiv(keys, ROWS), tl.program_id(0).to(tl.int64)
    b, h, key = (
        program // HEADS // tiles,
        program % HEADS,
        program // HEADS % tiles * ROWS + tl.arange(0, ROWS)[:, None],
    )
    col, live = tl.arange(0, SIZE)[None, :], key < keys
    k = tl.load(K + b * k_b + h * k_h + key * k_s + col, live, 0).to(tl.float32)
    v = tl.load(V + b * v_b + h * v_h + key * v_s + col, live, 0).to(tl.float32)
    scales = SCALES + h * spaced + b * keys + key
    tl.store(scales, tl.load(K_SCALE + b * ks_b + h * ks_h + key * ks_s, live), live)
    tl.store(scales + HEADS * spaced, tl.load(V_SCALE + b * vs_b + h * vs_h + key * vs_s, live), live)
    tl.store(K_OUT + ((b * keys + key) * HEADS + h) * SIZE + col, k, live)
    tl.store(V_OUT + ((b * keys + key) * HEADS + h) * SIZE + col, v, live)


def expanded(k: Tensor, v: Tensor, k_scale: Tensor, v_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, keys, size = k.shape
    floats, rows = k.new_empty((2, batch * keys, heads, size), dtype=torch.bfloat16).unbind(0), 4096 // size
    scales = k.new_zeros((2 * heads, batch * keys + _SPARE), dtype=torch.float32)
    strides = [stride for x in (k, v, k_scale, v_scale) for stride in x.stride()[:3]]
    launch = int8_cache_expand.configure(4, HEADS=heads, SIZE=size, ROWS=rows)
    launch(
        batch * heads * ceil_div(keys, rows), k, v, k_scale, v_scale, *floats, scales, keys, scales.shape[1], *strides
    )
    return floats[0], floats[1], scales


def attention(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    (batch, heads, tokens, size), (keys, values, scales) = q.shape, expanded(k, v, *others[1:3])
    bounds = plan_for(q, (batch, tokens, k.shape[2]), options.causal, {})._pattern.intervals().bounds
    flat = q.transpose(1, 2).reshape(-1, heads, size).contiguous()
    flat = flat.clone() if flat.data_ptr() % 16 else flat
    out, lse = torch.empty_like(flat), flat.new_empty((heads, batch * tokens), dtype=torch.float32)
    extensions.CUDA.load().forward.default(flat, keys, values, bounds, None, options.scale, out, lse, scales)
    return [out.view(batch, tokens, heads, size).transpose(1, 2)]
