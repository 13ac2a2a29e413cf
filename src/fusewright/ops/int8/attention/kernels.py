"""Attention over int8 keys and values.

The query heads that share a key head are rows of one tile, so decoding reads the cache once. An int8 value is exact in
16-bit floats, so keys and values enter the products as they are, and their scales go onto the logits and the weights.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.int8.attention.reference import AttentionOptions
from fusewright.ops.int8.kernels.rounding import quantize
from fusewright.ops.int8.scales import stride_of
from fusewright.ops.kernel_math import exp
from fusewright.runtime import settings
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, Launch, ceil_div, next_power_of_2

_DECODE_ROWS, _MOST_SPLITS, _KEYS_OF_A_SPLIT = 16, 32, 128
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _store(target: tl.tensor, sums: tl.tensor, total: tl.tensor, live: tl.tensor, OUT_SCALE: tl.tensor) -> None:
    y = sums / tl.where(total == 0, 1.0, total)
    if OUT_SCALE is None:
        tl.store(target, y, live)
    else:
        tl.store(target, quantize(y, tl.load(OUT_SCALE).to(tl.float32)), live)


@triton.jit
def _scales(SCALES: tl.tensor, key: tl.tensor, used: tl.tensor, SHARED: tl.constexpr) -> tl.tensor:
    return (tl.load(SCALES) if SHARED else tl.load(SCALES + key, used, 0.0)[None, :]).to(tl.float32)


@Kernel
@triton.jit(do_not_specialize="tokens keys splits ks_b ks_h vs_b vs_h mask_b mask_h mask_t".split())
def int8_attend(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, Q_SCALE: tl.tensor, K_SCALE: tl.tensor,
    V_SCALE: tl.tensor, OUT_SCALE: tl.tensor, MASK: tl.tensor, STARTS: tl.tensor, LENGTHS: tl.tensor,
    SUMS: tl.tensor, STATS: tl.tensor, tokens: tl.tensor, keys: tl.tensor, splits: tl.tensor,
    q_b: tl.tensor, q_h: tl.tensor, q_t: tl.tensor, k_b: tl.tensor, k_h: tl.tensor, k_s: tl.tensor,
    v_b: tl.tensor, v_h: tl.tensor, v_s: tl.tensor, out_b: tl.tensor, out_h: tl.tensor, out_t: tl.tensor,
    ks_b: tl.tensor, ks_h: tl.tensor, vs_b: tl.tensor, vs_h: tl.tensor,
    mask_b: tl.tensor, mask_h: tl.tensor, mask_t: tl.tensor, start_b: tl.tensor, length_b: tl.tensor, scale: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr, K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, CAUSAL: tl.constexpr, ADDS: tl.constexpr,
    K_SHARED: tl.constexpr, V_SHARED: tl.constexpr, K_TYPE: tl.constexpr, V_TYPE: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS queries of one of the HEADS key heads, against one of `splits` parts of a sequence's keys.

    A head's keys have adjacent scales, or one that is SHARED.
    """
    tokens, keys, splits = tokens.to(tl.int32), keys.to(tl.int32), splits.to(tl.int32)
    blocks = tl.cdiv(tokens * GROUP, ROWS)
    split, rest = tl.program_id(0) % splits, tl.program_id(0) // splits
    block = blocks - 1 - rest % blocks  # the longest causal rows start first
    b, h = (rest // blocks // HEADS).to(tl.int64), (rest // blocks % HEADS).to(tl.int64)
    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    t, head = row // GROUP, h * GROUP + row % GROUP
    live = t < tokens

    begin, length = 0, keys
    if STARTS is not None:
        begin = tl.minimum(tl.maximum(tl.load(STARTS + b * start_b), 0), keys).to(tl.int32)
    if LENGTHS is not None:
        length = tl.minimum(tl.maximum(tl.load(LENGTHS + b * length_b), 0), keys).to(tl.int32)
    end = length
    if CAUSAL:
        end = tl.minimum(end, length - tokens + (block * ROWS + ROWS - 1) // GROUP + 1)
    share = tl.cdiv(tl.maximum(end - begin, 0), splits * COLS) * COLS
    begin += split * share
    end = tl.minimum(end, begin + share)

    k_col, v_col, step = tl.arange(0, K_BLOCK)[None, :], tl.arange(0, V_BLOCK)[None, :], tl.arange(0, COLS)
    q = tl.load(Q + b * q_b + head * q_h + t * q_t + k_col, live & (k_col < K_SIZE), 0.0).to(K_TYPE)
    if Q_SCALE is not None:
        scale *= tl.load(Q_SCALE).to(tl.float32)
    peak, total = tl.full([ROWS, 1], float("-inf"), tl.float32), tl.zeros([ROWS, 1], tl.float32)
    sums = tl.zeros([ROWS, V_BLOCK], tl.float32)
    # Whole tiles that every row sees need no bounds. A mask is read with them, and decoding waits for memory anyway.
    edge = begin
    if MASK is None and ROWS > 16:
        shared = tl.minimum(end, length - tokens + block * ROWS // GROUP + 1) if CAUSAL else end
        edge += tl.maximum(shared - begin, 0) // COLS * COLS
    for EDGE in tl.static_range(0 if MASK is None and ROWS > 16 else 1, 2):
        for first in range(edge if EDGE else begin, end if EDGE else edge, COLS):
            key = first + step
            used = key < end if EDGE else step >= 0
            k = tl.load(K + b * k_b + h * k_h + key[:, None] * k_s + k_col, used[:, None] & (k_col < K_SIZE), 0.0)
            logits = tl.dot(q, tl.trans(k.to(K_TYPE)), input_precision="ieee")
            if K_SCALE is None:
                logits *= scale
            else:
                logits *= _scales(K_SCALE + b * ks_b + h * ks_h, key, used, K_SHARED) * scale
            if EDGE:
                seen = live & used[None, :]
                if CAUSAL:
                    seen &= key[None, :] <= length - tokens + t
                if MASK is not None:
                    given = tl.load(MASK + b * mask_b + head * mask_h + t * mask_t + key[None, :], seen, 0)
                    if ADDS:
                        logits += given.to(tl.float32)
                    else:
                        seen &= given != 0
                logits = tl.where(seen, logits, float("-inf"))
            higher = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
            base = tl.where(higher == float("-inf"), 0.0, higher)
            weights, fade = exp(logits - base), exp(peak - base)
            peak, total = higher, total * fade + tl.sum(weights, 1, keep_dims=True)
            if V_SCALE is not None:
                weights *= _scales(V_SCALE + b * vs_b + h * vs_h, key, used, V_SHARED)
            v = tl.load(V + b * v_b + h * v_h + key[:, None] * v_s + v_col, used[:, None] & (v_col < V_SIZE), 0.0)
            sums = tl.dot(weights.to(V_TYPE), v.to(V_TYPE), sums * fade, input_precision="ieee")

    if SUMS is None:
        _store(OUT + b * out_b + head * out_h + t * out_t + v_col, sums, total, live & (v_col < V_SIZE), OUT_SCALE)
    else:
        part = ((b * (HEADS * GROUP) + head) * tokens + t) * splits + split
        tl.store(SUMS + part * V_BLOCK + v_col, sums, live)
        tl.store(STATS + 2 * part, peak, live)
        tl.store(STATS + 2 * part + 1, total, live)


@Kernel
@triton.jit(do_not_specialize=["tokens", "splits"])
def int8_attend_merge(
    SUMS: tl.tensor, STATS: tl.tensor, OUT: tl.tensor, OUT_SCALE: tl.tensor,
    tokens: tl.tensor, splits: tl.tensor, out_b: tl.tensor, out_h: tl.tensor, out_t: tl.tensor,
    HEADS: tl.constexpr, V_SIZE: tl.constexpr, V_BLOCK: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """One query's result from its parts."""
    row = tl.program_id(0).to(tl.int64)
    split, col = tl.arange(0, SPLITS)[:, None], tl.arange(0, V_BLOCK)[None, :]
    part, live = row * splits + split, split < splits
    peaks = tl.load(STATS + 2 * part, live, float("-inf"))
    peak = tl.max(peaks, 0, keep_dims=True)
    fade = tl.exp(peaks - tl.where(peak == float("-inf"), 0.0, peak))
    total = tl.sum(tl.load(STATS + 2 * part + 1, live, 0.0) * fade, 0, keep_dims=True)
    sums = tl.sum(tl.load(SUMS + part * V_BLOCK + col, live, 0.0) * fade, 0, keep_dims=True)
    target = OUT + row // tokens // HEADS * out_b + row // tokens % HEADS * out_h + row % tokens * out_t
    _store(target + col, sums, total, col < V_SIZE, OUT_SCALE)


def _product_types(q: torch.dtype, k: torch.dtype, out: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Weights times an int8 value's scale would underflow float16."""
    if torch.float32 in (q, k, out) or settings.current.interpret:  # the interpreter has no bfloat16 product
        return torch.float32, torch.float32
    if k is not torch.int8:
        return (k, k) if q is k else (torch.float32, torch.float32)
    return torch.bfloat16 if q is torch.int8 else q, torch.bfloat16


@lru_cache(maxsize=256)
def _plan(
    device: torch.device, dtypes: tuple[Any, ...], shape: tuple[int, ...], decode: bool, **switches: bool
) -> tuple[Launch, int, int, int]:
    """The launch, its rows, the padded size of v's heads, and how many programs fill the GPU."""
    (heads, group, k_size, v_size), facts = shape, read_facts(device)
    k_type, v_type = _product_types(*dtypes)
    k_block, v_block = (max(16, next_power_of_2(size)) for size in (k_size, v_size))
    if min(k_block, v_block) < 64:  # one swizzle for all tiles: see `plan` in the delta rule's tuning.py
        k_block = v_block = max(k_block, v_block)
    row_bytes, roomy = max(k_block, v_block) * k_type.itemsize, (facts.shared_memory or 0) >= 2**17
    rows = _DECODE_ROWS if decode or k_type is torch.float32 else 128 if row_bytes <= 256 and roomy else 64
    cols = max(16, min(64, (16384 if roomy and k_type is not torch.float32 else 8192) // row_bytes))
    launch = int8_attend.configure(
        8 if rows * v_block >= 2**13 else 4, HEADS=heads, GROUP=group, K_SIZE=k_size, V_SIZE=v_size, K_BLOCK=k_block,
        V_BLOCK=v_block, ROWS=rows, COLS=cols, K_TYPE=_TYPES[k_type], V_TYPE=_TYPES[v_type],
        NUM_STAGES=3 if roomy and not switches["ADDS"] else 2, **switches,
    )  # fmt: skip
    return launch, rows, v_block, 2 * (facts.multiprocessors or 8)


def _adjacent(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def _adjacent_or_shared(scale: Tensor | None) -> tuple[Tensor | None, bool]:
    if scale is None or scale.stride(2) == 0:
        return scale, True
    return scale if scale.stride(2) == 1 else scale.contiguous(), False


def _strides(x: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if x is None else x.stride()[:3]


def attention(
    options: AttentionOptions,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    out_scale: Tensor | None,
    mask: Tensor | None,
    starts: Tensor | None,
    lengths: Tensor | None,
) -> list[Tensor]:
    (batch, heads, tokens, k_size), (_, key_heads, keys, v_size) = q.shape, v.shape
    group = heads // key_heads
    decode = tokens * group <= _DECODE_ROWS
    if decode:  # transformers may pass a group's heads as tokens, and reshapes them back
        out = q.new_empty((batch, heads, tokens, v_size), dtype=options.out_dtype)
    else:  # the output projection wants each token's heads side by side
        out = q.new_empty((batch, tokens, heads, v_size), dtype=options.out_dtype).transpose(1, 2)
    if not (out.numel() and keys):
        return [out.zero_()]
    q, k, v = _adjacent(q), _adjacent(k), _adjacent(v)
    adds = mask is not None and mask.is_floating_point()
    if mask is not None:
        mask = _adjacent(mask.expand(-1, -1, -1, keys))
        mask = (mask if adds else mask.view(torch.uint8)).expand(batch, heads, tokens, keys)
    dtypes, shape = (q.dtype, k.dtype, out.dtype), (key_heads, group, k_size, v_size)
    (k_scale, k_shared), (v_scale, v_shared) = _adjacent_or_shared(k_scale), _adjacent_or_shared(v_scale)
    launch, rows, v_block, enough = _plan(
        q.device, dtypes, shape, decode, CAUSAL=options.causal, ADDS=adds, K_SHARED=k_shared, V_SHARED=v_shared
    )
    programs, queries = batch * key_heads * ceil_div(tokens * group, rows), batch * heads * tokens
    splits = max(1, min(enough // programs, ceil_div(keys, _KEYS_OF_A_SPLIT), _MOST_SPLITS))
    sums = q.new_empty((queries, splits, v_block), dtype=torch.float32) if splits > 1 else None
    stats = q.new_empty((queries, splits, 2), dtype=torch.float32) if splits > 1 else None
    pointers = q, k, v, out, q_scale, k_scale, v_scale, out_scale, mask, starts, lengths, sums, stats
    strides = [stride for x in (q, k, v, out) for stride in _strides(x)]
    strides += (*_strides(k_scale)[:2], *_strides(v_scale)[:2], *_strides(mask))
    bounds = stride_of(starts), stride_of(lengths)
    launch(programs * splits, *pointers, tokens, keys, splits, *strides, *bounds, options.scale)
    if splits > 1:
        merge = int8_attend_merge.configure(4, HEADS=heads, V_SIZE=v_size, V_BLOCK=v_block, SPLITS=_MOST_SPLITS)
        merge(queries, sums, stats, out, out_scale, tokens, splits, *_strides(out))
    return [out]
