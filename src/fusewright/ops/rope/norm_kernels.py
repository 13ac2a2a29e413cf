"""The triton backend of `norm_rope`: each head's RMSNorm and its rotation in one pass, which halves their traffic."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.norm.launchers import sum_partials
from fusewright.ops.rope.kernels import saved_tables
from fusewright.ops.rope.reference import NormRopeOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, Launch, ceil_div, next_power_of_2

# Pairs in a tile, warps, pipeline stages and programs for each multiprocessor, measured on an H100.
_FORWARD = (1024, 4, 1, 0)
_BACKWARD = (2048, 4, 3, 2)


@triton.jit
def _halves(base: tl.tensor, col: tl.tensor, mask: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    first = tl.load(base + col, mask, other=0.0).to(tl.float32)
    return first, tl.load(base + PAIRS + col, mask, other=0.0).to(tl.float32)


@triton.jit
def _either(is_k: tl.tensor, of_q: tl.tensor, of_k: tl.tensor) -> tl.tensor:
    chosen = of_q
    if is_k:
        chosen = of_k
    return chosen


@triton.jit
def _normalise(x1: tl.tensor, x2: tl.tensor, eps: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, axis=2, keep_dims=True) / (2 * PAIRS) + eps)
    return x1 * rstd, x2 * rstd, rstd


@Kernel
@triton.jit(do_not_specialize=["rows", "tokens"])
def norm_rope_forward(
    Q: tl.tensor, K: tl.tensor, Q_WEIGHT: tl.tensor, K_WEIGHT: tl.tensor, COS: tl.tensor, SIN: tl.tensor,
    Q_OUT: tl.tensor, K_OUT: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor, table_b: tl.tensor, eps: tl.float32, offset: tl.float32,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, V_HEADS: tl.constexpr, PAIRS: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, CAST_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Reads and writes q and k, contiguous `[rows, heads, 2·PAIRS]`, once. A tile is HEADS heads of one of them.

    With V_HEADS, each row of Q holds q, k and v, and there is no K. Then the weights and the results may be absent too,
    for a rotation in place.
    """
    GROUPS: tl.constexpr = (Q_HEADS + K_HEADS) // HEADS
    head = tl.program_id(0) % GROUPS * HEADS
    is_k = head >= Q_HEADS
    row = (tl.program_id(0) // GROUPS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    col, heads = tl.arange(0, BLOCK)[None, None, :], head + tl.arange(0, HEADS)[None, :, None]
    mask = (row < rows) & (col < PAIRS)
    at = (row * tl.where(is_k, K_HEADS, Q_HEADS) + heads - tl.where(is_k, Q_HEADS, 0)) * (2 * PAIRS)
    table = row // tokens * table_b + row % tokens * (2 * PAIRS)
    if V_HEADS:
        source = Q + (row * (Q_HEADS + K_HEADS + V_HEADS) + heads) * (2 * PAIRS)
    else:
        source = _either(is_k, Q, K) + at

    y1, y2 = _halves(source, col, mask, PAIRS)
    cos1, cos2 = _halves(COS + table, col, mask, PAIRS)
    sin1, sin2 = _halves(SIN + table, col, mask, PAIRS)
    if Q_WEIGHT is None:
        target = source
        tl.debug_barrier()  # no thread may store what another, with the same elements, has yet to load
    else:
        target = _either(is_k, Q_OUT, K_OUT) + at
        w1, w2 = _halves(_either(is_k, Q_WEIGHT, K_WEIGHT), col, col < PAIRS, PAIRS)
        y1, y2, _ = _normalise(y1, y2, eps, PAIRS)
        if CAST_EARLY:
            y1, y2 = y1.to(Q.dtype.element_ty).to(tl.float32), y2.to(Q.dtype.element_ty).to(tl.float32)
        y1, y2 = y1 * (w1 + offset), y2 * (w2 + offset)
    tl.store(target + col, y1 * cos1 - y2 * sin1, mask)
    tl.store(target + PAIRS + col, y2 * cos2 + y1 * sin2, mask)


@Kernel
@triton.jit(do_not_specialize=["rows", "tokens"])
def norm_rope_backward(
    DQ: tl.tensor, DK: tl.tensor, Q: tl.tensor, K: tl.tensor, Q_WEIGHT: tl.tensor, K_WEIGHT: tl.tensor,
    COS: tl.tensor, SIN: tl.tensor, Q_GRAD: tl.tensor, K_GRAD: tl.tensor, V_GRAD: tl.tensor, PARTIALS: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor, table_b: tl.tensor,
    q_b: tl.tensor, q_t: tl.tensor, q_h: tl.tensor, k_b: tl.tensor, k_t: tl.tensor, k_h: tl.tensor,
    eps: tl.float32, offset: tl.float32,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, V_HEADS: tl.constexpr, PAIRS: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Reads the input and the incoming gradient, whose strides are `_b`, `_t` and `_h`, and writes the input's.

    A program keeps to one group of heads, and leaves its share of both weights' gradients, one of them zero, in
    `PARTIALS[2, programs, 2·PAIRS]`. With V_HEADS, DQ is laid out as Q is, and gets a copy of the contiguous V_GRAD.
    """
    ALL: tl.constexpr = Q_HEADS + K_HEADS + V_HEADS
    GROUPS: tl.constexpr = ALL // HEADS
    head = tl.program_id(0) % GROUPS * HEADS
    is_k = head >= Q_HEADS
    col, heads = tl.arange(0, BLOCK)[None, None, :], (head + tl.arange(0, HEADS)[None, :, None]).to(tl.int64)
    own_heads = heads - tl.where(is_k, Q_HEADS, 0)
    grad = _either(is_k, Q_GRAD, K_GRAD) + own_heads * _either(is_k, q_h, k_h)
    grad_b, grad_t = _either(is_k, q_b, k_b), _either(is_k, q_t, k_t)
    if V_HEADS:
        source, target, stride, within = Q, DQ, ALL * 2 * PAIRS, heads * (2 * PAIRS)
    else:
        source, target = _either(is_k, Q, K), _either(is_k, DQ, DK)
        stride, within = tl.where(is_k, K_HEADS, Q_HEADS) * (2 * PAIRS), own_heads * (2 * PAIRS)
    if Q_WEIGHT is not None:
        w1, w2 = _halves(_either(is_k, Q_WEIGHT, K_WEIGHT), col, col < PAIRS, PAIRS)
    dw1 = tl.zeros([TOKENS, HEADS, BLOCK], tl.float32)
    dw2 = tl.zeros([TOKENS, HEADS, BLOCK], tl.float32)

    first, step = (tl.program_id(0) // GROUPS * TOKENS).to(tl.int64), tl.num_programs(0) // GROUPS * TOKENS
    if V_HEADS:
        if head >= Q_HEADS + K_HEADS:
            for start in tl.range(first, rows, step, num_stages=STAGES):
                row = start + tl.arange(0, TOKENS)[:, None, None].to(tl.int64)
                mask = (row < rows) & (col < PAIRS)
                v1, v2 = _halves(V_GRAD + (row * V_HEADS + own_heads - K_HEADS) * (2 * PAIRS), col, mask, PAIRS)
                tl.store(target + row * stride + within + col, v1, mask)
                tl.store(target + row * stride + within + PAIRS + col, v2, mask)
            first += rows
    for start in tl.range(first, rows, step, num_stages=STAGES):
        row = start + tl.arange(0, TOKENS)[:, None, None].to(tl.int64)
        mask = (row < rows) & (col < PAIRS)
        b = row // tokens
        t = row - b * tokens
        at, table = row * stride + within, b * table_b + t * (2 * PAIRS)
        g1, g2 = _halves(grad + b * grad_b + t * grad_t, col, mask, PAIRS)
        cos1, cos2 = _halves(COS + table, col, mask, PAIRS)
        sin1, sin2 = _halves(SIN + table, col, mask, PAIRS)
        dy1, dy2 = g1 * cos1 + g2 * sin2, g2 * cos2 - g1 * sin1
        if Q_WEIGHT is not None:
            x1, x2 = _halves(source + at, col, mask, PAIRS)
            n1, n2, rstd = _normalise(x1, x2, tl.where(row < rows, eps, 1.0), PAIRS)  # idle rows stay finite at eps=0
            dw1 += dy1 * n1
            dw2 += dy2 * n2
            dn1, dn2 = dy1 * (w1 + offset), dy2 * (w2 + offset)
            along = tl.sum(dn1 * n1 + dn2 * n2, axis=2, keep_dims=True) / (2 * PAIRS)
            dy1, dy2 = (dn1 - n1 * along) * rstd, (dn2 - n2 * along) * rstd
        tl.store(target + at + col, dy1, mask)
        tl.store(target + at + PAIRS + col, dy2, mask)

    if Q_WEIGHT is not None:
        pair = tl.arange(0, BLOCK)
        sum1, sum2 = tl.sum(tl.sum(dw1, axis=1), axis=0), tl.sum(tl.sum(dw2, axis=1), axis=0)
        for parameter in tl.static_range(2):
            slot = PARTIALS + (parameter * tl.num_programs(0) + tl.program_id(0)) * (2 * PAIRS)
            mine = is_k.to(tl.int32) == parameter
            tl.store(slot + pair, tl.where(mine, sum1, 0.0), pair < PAIRS)
            tl.store(slot + PAIRS + pair, tl.where(mine, sum2, 0.0), pair < PAIRS)


@cache
def plan(
    q_heads: int, k_heads: int, v_heads: int, size: int, cast_early: bool, backward_on: torch.device | None
) -> tuple[Launch, int, int, int]:
    """The launch, the tokens in a tile, the tiles across the heads, and for backward the most tiles down the tokens."""
    pairs_per_tile, warps, stages, resident = _BACKWARD if backward_on else _FORWARD
    block, both = next_power_of_2(size // 2), q_heads | k_heads
    vectors = max(1, pairs_per_tile // block)
    heads = min(vectors, both & -both)  # a power of two that divides both counts
    groups = (q_heads + k_heads + (v_heads if backward_on else 0)) // heads
    tile = {"Q_HEADS": q_heads, "K_HEADS": k_heads, "V_HEADS": v_heads, "PAIRS": size // 2}
    tile |= {"HEADS": heads, "BLOCK": block, "TOKENS": vectors // heads}
    if backward_on is None:
        return norm_rope_forward.configure(warps, CAST_EARLY=cast_early, **tile), tile["TOKENS"], groups, 0
    facts = read_facts(backward_on)
    launch = norm_rope_backward.configure(warps, STAGES=stages if facts.shared_memory > 2**17 else 1, **tile)
    return launch, tile["TOKENS"], groups, max(1, facts.multiprocessors * resident // groups)


def table_stride(cos: Tensor) -> int:
    batch, tokens, size = cos.shape
    return tokens * size if batch > 1 else 0


def _forward(options: NormRopeOptions, *tensors: Tensor, dry: bool) -> tuple[list[Tensor], list[Tensor]]:
    q, k, q_weight, k_weight, cos, sin = [tensor.contiguous() for tensor in tensors]
    outputs = [torch.empty_like(q, dtype=options.out_dtype), torch.empty_like(k, dtype=options.out_dtype)]
    batch, tokens, q_heads, size = q.shape
    if not dry and (rows := batch * tokens):
        launch, tile_tokens, groups, _ = plan(q_heads, k.shape[2], 0, size, options.cast_before_weight, None)
        launch(
            ceil_div(rows, tile_tokens) * groups, q, k, q_weight, k_weight, cos, sin, *outputs,
            rows, tokens, table_stride(cos), options.eps, options.offset,
        )  # fmt: skip
    return outputs, []


def _backward(
    options: NormRopeOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    q, k, q_weight, k_weight, cos, sin = tensors = [tensor.contiguous() for tensor in saved]
    dq, dk, dq_weight, dk_weight = results = [torch.empty_like(tensor) for tensor in tensors[:4]]
    batch, tokens, q_heads, size = q.shape
    if not dry and (rows := batch * tokens):
        q_grad, k_grad = [grad if grad.stride(3) == 1 else grad.contiguous() for grad in grads]
        launch, tile_tokens, groups, most = plan(q_heads, k.shape[2], 0, size, False, q.device)
        programs = min(most, ceil_div(rows, tile_tokens)) * groups
        partials = q.new_empty(2 * programs * size, dtype=torch.float32)
        launch(
            programs, dq, dk, q, k, q_weight, k_weight, cos, sin, q_grad, k_grad, None, partials,
            rows, tokens, table_stride(cos), *q_grad.stride()[:3], *k_grad.stride()[:3], options.eps, options.offset,
        )  # fmt: skip
        if needs[2] or needs[3]:
            sum_partials(partials, programs, size, dq_weight, dk_weight)
    elif not dry:
        dq_weight.zero_(), dk_weight.zero_()
    return *[result if needed else None for result, needed in zip(results, needs, strict=False)], None, None


norm_rope = differentiable(
    "norm_rope",
    inputs=6,
    options=NormRopeOptions,
    forward=_forward,
    save=lambda inputs, *_: saved_tables(inputs, 4),
    backward=_backward,
)
