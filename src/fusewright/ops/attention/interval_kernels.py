"""Attention over flat tokens, in which each query sees one run of keys.

That covers causal rows, padding, packed documents, windows and chunks, with nothing to plan for a shape. `BOUNDS` is
`[tokens, 4]`: the run `[first, last)` of keys that a token sees, and a run that holds all the queries that see it.
Tiles outside those runs are skipped. A query that sees nothing gives zeros. q, k and v are `[tokens, heads, SIZE]`,
with any spacing of tokens; results and gradients are contiguous. Every sum has a fixed order.
"""

import triton
import triton.language as tl

from fusewright.runtime.launch import Kernel

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tile(
    base: tl.tensor, start: tl.tensor, end: tl.tensor,
    STRIDE: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    token, feature = tl.arange(0, COUNT)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = token < end - start
    if SIZE < BLOCK:
        inside = inside & (feature < SIZE)
    return base + start.to(tl.int64) * STRIDE + (token * STRIDE + feature), inside


@triton.jit
def _load(
    base: tl.tensor, start: tl.tensor, end: tl.tensor,
    STRIDE: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    place, inside = _tile(base, start, end, STRIDE, COUNT, SIZE, BLOCK)
    return tl.load(place, inside, other=0.0)


@triton.jit
def _runs(bounds: tl.tensor, token: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(bounds + 4 * token, token < end, other=0), tl.load(bounds + 4 * token + 1, token < end, other=0)


@triton.jit
def _hull(first: tl.tensor, last: tl.tensor) -> tl.tensor:
    end = tl.max(last)
    return tl.min(tl.where(last > first, first, end)), end


@triton.jit
def _sees(key: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    return (key >= first) & (key < last)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def interval_attention(
    OUT: tl.tensor, LSE: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor, BOUNDS: tl.tensor,
    tokens: tl.tensor, scale: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Two products for each tile. LSE is `[HEADS, tokens]`, in base 2. Later tiles, which see more, start first."""
    head, count = tl.program_id(0) % HEADS, tokens.to(tl.int32)
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * ROWS
    query = top + tl.arange(0, ROWS)
    first, last = _runs(BOUNDS, query, count)
    begin, end = _hull(first, last)
    q = _load(Q + head * SIZE, top, count, Q_STRIDE, ROWS, SIZE, BLOCK)
    highest, total = tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, BLOCK], tl.float32)
    for left in range(begin, end, COLS):
        start = tl.cast(left, tl.int32)
        k = _load(K + head // GROUP * SIZE, start, end, K_STRIDE, COLS, SIZE, BLOCK)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E)
        seen = _sees(tl.arange(0, COLS)[None, :], (first - start)[:, None], (last - start)[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        v = _load(V + head // GROUP * SIZE, start, end, V_STRIDE, COLS, SIZE, BLOCK)
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
        highest, total = higher, total * fade + tl.sum(weights, 1)
    total = tl.where(last > first, total, 1.0)
    place, inside = _tile(OUT + head * SIZE, top, count, HEADS * SIZE, ROWS, SIZE, BLOCK)
    tl.store(place, out / total[:, None], inside)
    tl.store(LSE + head * tokens + query, tl.where(last > first, highest + tl.log2(total), 0.0), query < count)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def interval_attention_queries(
    DQ: tl.tensor, DELTA: tl.tensor, GRAD: tl.tensor, OUT: tl.tensor, LSE: tl.tensor,
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, BOUNDS: tl.tensor, tokens: tl.tensor, scale: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of q, from three products for each tile. DELTA gets each query's `grad · out`, laid out as LSE."""
    head, count = tl.program_id(0) % HEADS, tokens.to(tl.int32)
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * ROWS
    query = top + tl.arange(0, ROWS)
    first, last = _runs(BOUNDS, query, count)
    begin, end = _hull(first, last)
    q = _load(Q + head * SIZE, top, count, Q_STRIDE, ROWS, SIZE, BLOCK)
    grad = _load(GRAD + head * SIZE, top, count, HEADS * SIZE, ROWS, SIZE, BLOCK)
    out = _load(OUT + head * SIZE, top, count, HEADS * SIZE, ROWS, SIZE, BLOCK)
    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(DELTA + head * tokens + query, delta, query < count)
    lse = tl.load(LSE + head * tokens + query, query < count, other=0.0)
    dq = tl.zeros([ROWS, BLOCK], tl.float32)
    for left in range(begin, end, COLS):
        start = tl.cast(left, tl.int32)
        k = _load(K + head // GROUP * SIZE, start, end, K_STRIDE, COLS, SIZE, BLOCK)
        v = _load(V + head // GROUP * SIZE, start, end, V_STRIDE, COLS, SIZE, BLOCK)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E) - lse[:, None]
        seen = _sees(tl.arange(0, COLS)[None, :], (first - start)[:, None], (last - start)[:, None])
        weights = tl.exp2(tl.where(seen, scores, float("-inf")))
        dscores = weights * (tl.dot(grad, tl.trans(v), input_precision="ieee") - delta[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision="ieee")
    place, inside = _tile(DQ + head * SIZE, top, count, HEADS * SIZE, ROWS, SIZE, BLOCK)
    tl.store(place, dq * scale, inside)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def interval_attention_keys(
    DK: tl.tensor, DV: tl.tensor, DELTA: tl.tensor, GRAD: tl.tensor, LSE: tl.tensor,
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, BOUNDS: tl.tensor, tokens: tl.tensor, scale: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of COLS keys and values, from four products for each tile of each head in their group."""
    SHARED: tl.constexpr = HEADS // GROUP
    own, count, left = tl.program_id(0) % SHARED, tokens.to(tl.int32), tl.program_id(0) // SHARED * COLS
    key = left + tl.arange(0, COLS)
    earliest, latest = _runs(BOUNDS + 2, key, count)
    begin, end = _hull(earliest, latest)
    k = _load(K + own * SIZE, left, count, K_STRIDE, COLS, SIZE, BLOCK)
    v = _load(V + own * SIZE, left, count, V_STRIDE, COLS, SIZE, BLOCK)
    dk, dv = tl.zeros([COLS, BLOCK], tl.float32), tl.zeros([COLS, BLOCK], tl.float32)
    for step in range(0, tl.cdiv(end - begin, ROWS) * GROUP):
        head, top = own * GROUP + step % GROUP, begin + step // GROUP * ROWS
        query = top + tl.arange(0, ROWS)
        first, last = _runs(BOUNDS, query, end)
        q = _load(Q + head * SIZE, top, end, Q_STRIDE, ROWS, SIZE, BLOCK)
        grad = _load(GRAD + head * SIZE, top, end, HEADS * SIZE, ROWS, SIZE, BLOCK)
        lse = tl.load(LSE + head * tokens + query, query < end, other=0.0)
        delta = tl.load(DELTA + head * tokens + query, query < end, other=0.0)
        scores = tl.dot(k, tl.trans(q), input_precision="ieee") * (scale * _LOG2_E) - lse[None, :]
        weights = tl.exp2(tl.where(_sees(key[:, None], first[None, :], last[None, :]), scores, float("-inf")))
        dv = tl.dot(weights.to(q.dtype), grad, dv, input_precision="ieee")
        dscores = weights * (tl.dot(v, tl.trans(grad), input_precision="ieee") - delta[None, :])
        dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision="ieee")
    place, inside = _tile(DK + own * SIZE, left, count, SHARED * SIZE, COLS, SIZE, BLOCK)
    tl.store(place, dk * scale, inside)
    place, inside = _tile(DV + own * SIZE, left, count, SHARED * SIZE, COLS, SIZE, BLOCK)
    tl.store(place, dv, inside)
