"""The attention residual's triton backend. For each token, with n sources s of a width D:

    r = rsqrt(mean(s²) + eps),  l = r · (query · s),  p = softmax(l),  m = Σ p·s,  y = m or rms_norm(m) · weight

`STATS[rows, n + 2, 2]` holds each source's l and r; the largest l and the softmax's reciprocal sum; and the index of
that largest l.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.kernel_math import exp
from fusewright.ops.norm.launchers import sum_partials
from fusewright.ops.residual.reference import ResidualOptions, passed_on
from fusewright.runtime import settings
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, Launch, contiguous, dense_like, next_power_of_2

_WIDE = 4096
"""A wider token fills a multiprocessor, so a second visit to its sources costs more than keeping m."""
_INTERPRETED = tl.constexpr(settings.current.interpret)


@triton.jit
def _start(STACKED: tl.tensor, LAST: tl.tensor, index: tl.tensor, stacked: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Where a source begins, or its gradient."""
    start = STACKED + index * size
    if LAST is not None:
        if index == stacked:
            start = LAST
    return start


@triton.jit
def _read(start: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(start + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def _two_sums(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """In one exchange between the warps."""
    if _INTERPRETED:  # NumPy would add down a column one by one, and lose a digit
        return tl.sum(first), tl.sum(second)
    return tl.split(tl.sum(tl.join(first, second), 0))


@Kernel
@triton.jit(do_not_specialize=["rows", "stacked"])
def residual_forward(
    SOURCES: tl.tensor, PARTIAL: tl.tensor, QUERY: tl.tensor, WEIGHT: tl.tensor, Y: tl.tensor, STATS: tl.tensor,
    MIXED: tl.tensor, rows: tl.tensor, stacked: tl.tensor, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One token, with a running softmax: n reads and one write, or two with MIXED."""
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask, offsets, count = col < WIDTH, row * WIDTH + col, stacked + (PARTIAL is not None)
    query, stats = _read(QUERY, col, mask), STATS + 2 * (count + 2) * row
    mixed, top, total, best = tl.zeros([BLOCK], tl.float32), -float("inf"), 0.0, 0.0
    for index in tl.range(count, num_stages=STAGES):
        s = _read(_start(SOURCES, PARTIAL, index, stacked, rows * WIDTH), offsets, mask)
        squares, product = _two_sums(s * s, s * query)
        rstd = tl.rsqrt(squares / WIDTH + eps)
        score = product * rstd
        tl.store(stats + 2 * index, score)
        tl.store(stats + 2 * index + 1, rstd)
        highest, best = tl.maximum(top, score), tl.where(score > top, tl.cast(index, tl.float32), best)
        kept, share = exp(top - highest), exp(score - highest)
        mixed, top, total = kept * mixed + share * s, highest, kept * total + share
    tl.store(stats + 2 * count, top)
    tl.store(stats + 2 * count + 1, 1 / total)
    tl.store(stats + 2 * count + 2, best)
    mixed *= 1 / total
    if MIXED is not None:
        tl.store(MIXED + offsets, mixed, mask)
    if WEIGHT is not None:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed) / WIDTH + eps) * _read(WEIGHT, col, mask)
    tl.store(Y + offsets, mixed, mask)


@Kernel
@triton.jit(do_not_specialize=["rows", "stacked"])
def residual_backward(
    SOURCES: tl.tensor, PARTIAL: tl.tensor, QUERY: tl.tensor, WEIGHT: tl.tensor, STATS: tl.tensor, MIXED: tl.tensor,
    DY: tl.tensor, LATER: tl.tensor, LATER_PARTIAL: tl.tensor, DSOURCES: tl.tensor, DPARTIAL: tl.tensor,
    SUMS: tl.tensor, rows: tl.tensor, stacked: tl.tensor, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """dl = p · dm·(s - m) and ds = p·dm + dl·r·(query - s·l·r / D), plus any gradient from LATER readers.

    The exact dl sum to zero, which undoes m's rounding where s - m is as small as that. The query's gradient is
    Σ dl·(r·s - m·Σ p·r). With MIXED, the top source comes last, and its ds takes the dl that closes the sum.

    n + 1 reads and n writes, and n more reads with LATER. m is one more read from MIXED, or else a visit to the sources
    that leaves them in the cache.
    Each program leaves its share of the query's and the weight's gradient in `SUMS[parameter, program, WIDTH]`.
    """
    group, groups, col = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, BLOCK)
    mask, count, size = col < WIDTH, stacked + (PARTIAL is not None), rows * WIDTH
    query = tl.load(QUERY + col, mask, 0.0)
    dquery, dweight = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    coming = tl.load(STATS + 2 * (count + 2) * group + 2 * count + 2)
    for row in range(group, rows, groups):
        offsets, stats, best = row * WIDTH + col, STATS + 2 * (count + 2) * row, coming.to(tl.int32)
        # The next token's top source is read a turn early, since the addresses of its loads depend on it.
        coming = tl.load(stats + 2 * (count + 2) * groups + 2 * count + 2, row + groups < rows, 0.0)
        dmixed, top, scale = _read(DY, offsets, mask), tl.load(stats + 2 * count), tl.load(stats + 2 * count + 1)
        if MIXED is not None:
            mixed = _read(MIXED, offsets, mask)
        else:
            mixed = tl.zeros([BLOCK], tl.float32)
            for index in tl.range(count, num_stages=STAGES):
                s = _read(_start(SOURCES, PARTIAL, index, stacked, size), offsets, mask)
                mixed += exp(tl.load(stats + 2 * index) - top) * scale * s
        if WEIGHT is not None:
            weighted = dmixed * _read(WEIGHT, col, mask)
            squares, product = _two_sums(mixed * mixed, weighted * mixed)
            outer = tl.rsqrt(squares / WIDTH + eps)
            dweight += dmixed * mixed * outer
            dmixed = outer * (weighted - mixed * (product * outer * outer / WIDTH))
        total, mean_rstd = 0.0, 0.0
        for turn in tl.range(count, num_stages=STAGES):
            index = turn
            if MIXED is not None:
                index = tl.where(turn == count - 1, best, turn + (turn >= best))
            s, later = _read(_start(SOURCES, PARTIAL, index, stacked, size), offsets, mask), 0.0
            if LATER is not None:
                later = _read(_start(LATER, LATER_PARTIAL, index, stacked, size), offsets, mask)
            score, rstd = tl.load(stats + 2 * index), tl.load(stats + 2 * index + 1)
            share = exp(score - top) * scale
            dscore = share * tl.sum(dmixed * (s - mixed))
            dproduct = dscore * rstd
            dquery += dproduct * s
            if MIXED is not None:
                dproduct = tl.where(turn == count - 1, -total * rstd, dproduct)
            total, mean_rstd = total + dscore, mean_rstd + share * rstd
            ds = share * dmixed + dproduct * (query.to(tl.float32) - s * (score * rstd / WIDTH)) + later
            tl.store(_start(DSOURCES, DPARTIAL, index, stacked, size) + offsets, ds, mask)
        dquery -= total * mean_rstd * mixed
    tl.store(SUMS + group * WIDTH + col, dquery, mask)
    if WEIGHT is not None:
        tl.store(SUMS + (groups + group) * WIDTH + col, dweight, mask)


@lru_cache(maxsize=256)
def _plan(kernel: Kernel, width: int, device: torch.device) -> tuple[Launch, int]:
    """The launch, and the most programs worth starting. Timed on an H100."""
    block, facts = next_power_of_2(width), read_facts(device)
    warps, stages = (8, 4) if width > _WIDE else (max(1, block // 1024), 3)
    stages = min(stages, 1 + (facts.shared_memory - 1) // (8 * block))  # each but one buffers two float32 rows
    return kernel.configure(warps, WIDTH=width, BLOCK=block, STAGES=stages), facts.multiprocessors * max(1, 8 // warps)


def _forward(
    options: ResidualOptions, sources: Tensor, partial: Tensor | None, query: Tensor, weight: Tensor | None, dry: bool
) -> tuple[list[Tensor], list[Tensor]]:
    stacked, width, y = sources.shape[0], sources.shape[-1], sources.new_empty(sources.shape[1:])
    rows = y.numel() // width if width else 0
    stats = y.new_empty((rows, stacked + (partial is not None) + 2, 2), dtype=torch.float32)
    mixed = torch.empty_like(y) if options.grad_enabled and width > _WIDE else None
    if not dry and rows:
        launch, _ = _plan(residual_forward, width, y.device)
        launch(rows, *contiguous(sources, partial, query, weight), y, stats, mixed, rows, stacked, options.eps)
    inputs = passed_on(sources, partial) if options.returns_inputs else []
    return [y, *inputs], [stats] if mixed is None else [stats, mixed]


def _backward(
    options: ResidualOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    inputs, stats, mixed = saved[:4], saved[4], saved[5] if len(saved) > 5 else None
    results: list[Any] = [None if tensor is None else dense_like(tensor) for tensor in inputs]
    stacked, width, rows = inputs[0].shape[0], inputs[0].shape[-1], stats.shape[0]
    if not dry and rows:
        launch, most = _plan(residual_backward, width, stats.device)
        groups = min(rows, most)
        sums, incoming = stats.new_empty(2 * groups * width), contiguous(*grads, None, None)[:3]
        launch(groups, *contiguous(*inputs), stats, mixed, *incoming, *results[:2], sums, rows, stacked, options.eps)
        sum_partials(sums, groups, width, *results[2:])
    elif not dry:
        results = [None if grad is None else grad.zero_() for grad in results]
    return [grad if needed else None for grad, needed in zip(results, needs, strict=True)]


attention_residual = differentiable(
    "attention_residual",
    inputs=4,
    options=ResidualOptions,
    forward=_forward,
    save=lambda inputs, outputs, extras: (*inputs, *extras),
    backward=_backward,
)
