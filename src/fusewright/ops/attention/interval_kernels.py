"""Attention over flat tokens, in which each query sees one run of keys.

That covers causal rows, padding, packed documents, windows and chunks, with nothing to plan for a shape. `BOUNDS` is as
`bounds.py` makes it. Tiles outside the runs are skipped, and those inside all of them need no mask. A query that sees
nothing gives zeros. q, k and v are `[tokens, heads, size]`, with any spacing of tokens; results and gradients are
contiguous. Every sum has a fixed order.

CAP is 0 without a soft cap, 1 with one, and 2 where the GPU's own tanh, which has 11 bits, is enough.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel_math import dropped, tanh
from fusewright.runtime.launch import Kernel

_LOG2_E = tl.constexpr(1.4426950408889634)
_COUNTS = ["queries", "keys", "threshold"]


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
    STRIDE: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, EDGE: tl.constexpr = True,
) -> tl.tensor:  # fmt: skip
    place, inside = _tile(base, start, end, STRIDE, COUNT, SIZE, BLOCK)
    return tl.load(place, inside, other=0.0) if EDGE or SIZE < BLOCK else tl.load(place)


@triton.jit
def _runs(bounds: tl.tensor, token: tl.tensor, end: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Each token's run; the run that holds them all; and, in steps from its start, the part that all of them hold."""
    first, last = (
        tl.load(bounds + 2 * token, token < end, other=0),
        tl.load(bounds + 2 * token + 1, token < end, other=0),
    )
    stop = tl.max(tl.where(last > first, last, 0))
    begin = tl.min(tl.where(last > first, first, stop))
    clear = tl.cdiv(tl.max(first) - begin, STEP)
    inner = tl.maximum(tl.maximum(tl.min(last) - begin, 0) // STEP - tl.maximum(clear, 0), 0)
    return first, last, begin, stop, clear, inner


@triton.jit
def _start(
    step: tl.tensor, begin: tl.tensor, clear: tl.tensor, inner: tl.tensor, STEP: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """Of an inner tile, or of one of those on both sides of them."""
    return tl.cast(begin + (step + tl.where(step < clear, 0, inner) if EDGE else step + clear) * STEP, tl.int32)


@triton.jit
def _hidden(x: tl.tensor, first: tl.tensor, last: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, COUNT)[None, :]
    return tl.where((column >= first[:, None]) & (column < last[:, None]), x, float("-inf"))


@triton.jit
def _scores(a: tl.tensor, b: tl.tensor, inward: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """The logits, but for a positive factor."""
    x = tl.dot(a, tl.trans(b), input_precision="ieee")
    if CAP == 2:
        x = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x * inward], tl.float32, True, 1)
    elif CAP == 1:
        x = tanh(x * inward)
    return x


@triton.jit
def _factors(scale: tl.tensor, cap: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """The one inside the cap, and the one that gives logits in base 2."""
    return scale / cap, (cap if CAP else scale) * _LOG2_E


@Kernel
@triton.jit(do_not_specialize=_COUNTS)
def interval_attention(
    OUT: tl.tensor, LSE: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor, BOUNDS: tl.tensor, SINKS: tl.tensor,
    SEEDS: tl.tensor, queries: tl.tensor, keys: tl.tensor, threshold: tl.tensor,
    scale: tl.float32, cap: tl.float32, kept: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    V_SIZE: tl.constexpr, V_BLOCK: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    CAP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Two products for each tile. Later tiles, which see more, start first.

    LSE is `[HEADS, queries]`, in base 2. It is huge for a query that sees nothing, whose weights are then 0 unmasked.
    """
    head, count = tl.program_id(0) % HEADS, queries.to(tl.int32)
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * ROWS
    query = top + tl.arange(0, ROWS)
    first, last, begin, end, clear, inner = _runs(BOUNDS, query, count, COLS)
    inward, factor = _factors(scale, cap, CAP)
    q = _load(Q + head * SIZE, top, count, Q_STRIDE, ROWS, SIZE, BLOCK)
    highest, total = tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, V_BLOCK], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(0, tl.cdiv(end - begin, COLS) - inner if EDGE else inner):
            start = _start(step, begin, clear, inner, COLS, EDGE)
            k = _load(K + head // GROUP * SIZE, start, end, K_STRIDE, COLS, SIZE, BLOCK, EDGE)
            scores = _scores(q, k, inward, CAP)
            if EDGE:
                scores = _hidden(scores, first - start, last - start, COLS)
            higher = tl.maximum(highest, tl.max(scores, 1) * factor)
            weights, fade = tl.exp2(scores * factor - higher[:, None]), tl.exp2(highest - higher)
            highest, total = higher, total * fade + tl.sum(weights, 1)
            if SEEDS is not None:
                key = start + tl.arange(0, COLS)
                weights = dropped(weights, SEEDS, (query * HEADS + head)[:, None], key[None, :], threshold)
            v = _load(V + head // GROUP * V_SIZE, start, end, V_STRIDE, COLS, V_SIZE, V_BLOCK, EDGE)
            out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
    total, share = tl.where(last > first, total, 1.0), 1.0
    if SINKS is not None:
        sink = tl.load(SINKS + head).to(tl.float32) * _LOG2_E
        higher = tl.maximum(highest, sink)
        share = tl.exp2(highest - higher)
        highest, total = higher, total * share + tl.exp2(sink - higher)
    place, inside = _tile(OUT + head * V_SIZE, top, count, HEADS * V_SIZE, ROWS, V_SIZE, V_BLOCK)
    tl.store(place, out * (share / (total * kept))[:, None], inside)
    tl.store(LSE + head * queries + query, tl.where(last > first, highest + tl.log2(total), 3e38), query < count)


@Kernel
@triton.jit(do_not_specialize=_COUNTS)
def interval_attention_queries(
    DQ: tl.tensor, DELTA: tl.tensor, DSINKS: tl.tensor, GRAD: tl.tensor, OUT: tl.tensor, LSE: tl.tensor,
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, BOUNDS: tl.tensor, SINKS: tl.tensor,
    SEEDS: tl.tensor, queries: tl.tensor, keys: tl.tensor, threshold: tl.tensor,
    scale: tl.float32, cap: tl.float32, kept: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    V_SIZE: tl.constexpr, V_BLOCK: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    CAP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of q, from three products for each tile.

    DELTA gets each query's `grad · out`, laid out as LSE. DSINKS gets each program's share of its head's gradient.
    """
    head, count = tl.program_id(0) % HEADS, queries.to(tl.int32)
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * ROWS
    query = top + tl.arange(0, ROWS)
    first, last, begin, end, clear, inner = _runs(BOUNDS, query, count, COLS)
    inward, factor = _factors(scale, cap, CAP)
    q = _load(Q + head * SIZE, top, count, Q_STRIDE, ROWS, SIZE, BLOCK)
    grad = _load(GRAD + head * V_SIZE, top, count, HEADS * V_SIZE, ROWS, V_SIZE, V_BLOCK)
    out = _load(OUT + head * V_SIZE, top, count, HEADS * V_SIZE, ROWS, V_SIZE, V_BLOCK)
    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(DELTA + head * queries + query, delta, query < count)
    lse = tl.load(LSE + head * queries + query, query < count, other=3e38)
    if SINKS is not None:
        sink = tl.load(SINKS + head).to(tl.float32) * _LOG2_E
        tl.store(DSINKS + tl.program_id(0), -tl.sum(tl.exp2(sink - lse) * delta))
    dq = tl.zeros([ROWS, BLOCK], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(0, tl.cdiv(end - begin, COLS) - inner if EDGE else inner):
            start = _start(step, begin, clear, inner, COLS, EDGE)
            k = _load(K + head // GROUP * SIZE, start, end, K_STRIDE, COLS, SIZE, BLOCK, EDGE)
            v = _load(V + head // GROUP * V_SIZE, start, end, V_STRIDE, COLS, V_SIZE, V_BLOCK, EDGE)
            scores = _scores(q, k, inward, CAP)
            dweights = tl.dot(grad, tl.trans(v), input_precision="ieee")
            logits = scores * factor - lse[:, None]
            if EDGE:
                logits = _hidden(logits, first - start, last - start, COLS)
            if SEEDS is not None:
                key = start + tl.arange(0, COLS)
                dweights = dropped(dweights / kept, SEEDS, (query * HEADS + head)[:, None], key[None, :], threshold)
            dscores = tl.exp2(logits) * (dweights - delta[:, None])
            if CAP:
                dscores *= 1 - scores * scores
            dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision="ieee")
    place, inside = _tile(DQ + head * SIZE, top, count, HEADS * SIZE, ROWS, SIZE, BLOCK)
    tl.store(place, dq * scale, inside)


@Kernel
@triton.jit(do_not_specialize=_COUNTS)
def interval_attention_keys(
    DELTA: tl.tensor, DK: tl.tensor, DV: tl.tensor, GRAD: tl.tensor, LSE: tl.tensor,
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, BOUNDS: tl.tensor,
    SEEDS: tl.tensor, queries: tl.tensor, keys: tl.tensor, threshold: tl.tensor,
    scale: tl.float32, cap: tl.float32, kept: tl.float32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    V_SIZE: tl.constexpr, V_BLOCK: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    CAP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of COLS keys and values, from four products for each tile of each head in their group.

    Where both sums would not fit in the registers, DK and DV each get a launch.
    """
    SHARED: tl.constexpr = HEADS // GROUP
    own, count, left = tl.program_id(0) % SHARED, keys.to(tl.int32), tl.program_id(0) // SHARED * COLS
    key = left + tl.arange(0, COLS)
    first, last, begin, end, clear, inner = _runs(BOUNDS + 2 * queries, key, count, ROWS)
    inward, factor = _factors(scale, cap, CAP)
    k = _load(K + own * SIZE, left, count, K_STRIDE, COLS, SIZE, BLOCK)
    v = _load(V + own * V_SIZE, left, count, V_STRIDE, COLS, V_SIZE, V_BLOCK)
    dk, dv = tl.zeros([COLS, BLOCK], tl.float32), tl.zeros([COLS, V_BLOCK], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(0, (tl.cdiv(end - begin, ROWS) - inner if EDGE else inner) * GROUP):
            head, top = own * GROUP + step % GROUP, _start(step // GROUP, begin, clear, inner, ROWS, EDGE)
            query = top + tl.arange(0, ROWS)
            q = _load(Q + head * SIZE, top, end, Q_STRIDE, ROWS, SIZE, BLOCK, EDGE)
            grad = _load(GRAD + head * V_SIZE, top, end, HEADS * V_SIZE, ROWS, V_SIZE, V_BLOCK, EDGE)
            lse = tl.load(LSE + head * queries + query, query < end, other=0.0)
            scores = _scores(k, q, inward, CAP)
            if DK is not None:
                delta = tl.load(DELTA + head * queries + query, query < end, other=0.0)
                dweights = tl.dot(v, tl.trans(grad), input_precision="ieee")
            logits = scores * factor - lse[None, :]
            if EDGE:
                logits = _hidden(logits, first - top, last - top, ROWS)
            weights = tl.exp2(logits)
            left_in = weights
            if SEEDS is not None:
                left_in = dropped(weights / kept, SEEDS, (query * HEADS + head)[None, :], key[:, None], threshold)
            if DV is not None:
                dv = tl.dot(left_in.to(q.dtype), grad, dv, input_precision="ieee")
            if DK is not None:
                if SEEDS is None:
                    dscores = weights * (dweights - delta[None, :])
                else:
                    dscores = left_in * dweights - weights * delta[None, :]
                if CAP:
                    dscores *= 1 - scores * scores
                dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision="ieee")
    if DK is not None:
        place, inside = _tile(DK + own * SIZE, left, count, SHARED * SIZE, COLS, SIZE, BLOCK)
        tl.store(place, dk * scale, inside)
    if DV is not None:
        place, inside = _tile(DV + own * V_SIZE, left, count, SHARED * V_SIZE, COLS, V_SIZE, V_BLOCK)
        tl.store(place, dv, inside)
