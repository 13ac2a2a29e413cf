"""The attention residual's triton backend. For each token, with n sources s of a width D:

    r = rsqrt(mean(s²) + eps),  l = r · (query · s),  p = softmax(l),  m = Σ p·s,  y = m or rms_norm(m) · weight

`STATS[rows, n + 1, 2]` holds each source's l and r, and then the largest l and the softmax's reciprocal sum.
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
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, Launch, dense_like, next_power_of_2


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
    return tl.split(tl.sum(tl.join(first, second), 0))


@Kernel
@triton.jit(do_not_specialize=["rows", "stacked"])
def residual_forward(
    SOURCES: tl.tensor, PARTIAL: tl.tensor, QUERY: tl.tensor, WEIGHT: tl.tensor, Y: tl.tensor, STATS: tl.tensor,
    rows: tl.tensor, stacked: tl.tensor, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One token, with a running softmax: n reads and one write."""
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask, offsets, count = col < WIDTH, row * WIDTH + col, stacked + (PARTIAL is not None)
    query, stats = _read(QUERY, col, mask), STATS + 2 * (count + 1) * row
    mixed, top, total = tl.zeros([BLOCK], tl.float32), -float("inf"), 0.0
    for index in tl.range(count, num_stages=STAGES):
        s = _read(_start(SOURCES, PARTIAL, index, stacked, rows * WIDTH), offsets, mask)
        squares, product = _two_sums(s * s, s * query)
        rstd = tl.rsqrt(squares / WIDTH + eps)
        score = product * rstd
        tl.store(stats + 2 * index, score)
        tl.store(stats + 2 * index + 1, rstd)
        highest = tl.maximum(top, score)
        kept, share = exp(top - highest), exp(score - highest)
        mixed, top, total = kept * mixed + share * s, highest, kept * total + share
    tl.store(stats + 2 * count, top)
    tl.store(stats + 2 * count + 1, 1 / total)
    mixed *= 1 / total
    if WEIGHT is not None:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed) / WIDTH + eps) * _read(WEIGHT, col, mask)
    tl.store(Y + offsets, mixed, mask)


@Kernel
@triton.jit(do_not_specialize=["rows", "stacked"])
def residual_backward(
    SOURCES: tl.tensor, PARTIAL: tl.tensor, QUERY: tl.tensor, WEIGHT: tl.tensor, STATS: tl.tensor, DY: tl.tensor,
    LATER: tl.tensor, LATER_PARTIAL: tl.tensor, DSOURCES: tl.tensor, DPARTIAL: tl.tensor, SUMS: tl.tensor,
    rows: tl.tensor, stacked: tl.tensor, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """dl = p · dm·(s - m) and ds = p·dm + dl·r·(query - s·l·r / D), plus any gradient from LATER readers.

    n + 1 reads and n writes, and n more reads with LATER. A token's second visit to its sources hits the cache.
    Each program leaves its share of the query's and the weight's gradient in `SUMS[parameter, program, WIDTH]`.
    """
    group, groups, col = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, BLOCK)
    mask, count, size = col < WIDTH, stacked + (PARTIAL is not None), rows * WIDTH
    query = tl.load(QUERY + col, mask, 0.0)
    dquery, dweight = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in range(group, rows, groups):
        offsets, stats = row * WIDTH + col, STATS + 2 * (count + 1) * row
        dmixed, mixed = _read(DY, offsets, mask), tl.zeros([BLOCK], tl.float32)
        top, scale = tl.load(stats + 2 * count), tl.load(stats + 2 * count + 1)
        for index in tl.range(count, num_stages=STAGES):
            s = _read(_start(SOURCES, PARTIAL, index, stacked, size), offsets, mask)
            mixed += exp(tl.load(stats + 2 * index) - top) * scale * s
        if WEIGHT is not None:
            weighted = dmixed * _read(WEIGHT, col, mask)
            squares, product = _two_sums(mixed * mixed, weighted * mixed)
            outer = tl.rsqrt(squares / WIDTH + eps)
            dweight += dmixed * mixed * outer
            dmixed = outer * (weighted - mixed * (product * outer * outer / WIDTH))
        for index in tl.range(count, num_stages=STAGES):
            s, later = _read(_start(SOURCES, PARTIAL, index, stacked, size), offsets, mask), 0.0
            if LATER is not None:
                later = _read(_start(LATER, LATER_PARTIAL, index, stacked, size), offsets, mask)
            score, rstd = tl.load(stats + 2 * index), tl.load(stats + 2 * index + 1)
            share = exp(score - top) * scale
            dproduct = share * rstd * tl.sum(dmixed * (s - mixed))
            dquery += dproduct * s
            ds = share * dmixed + dproduct * (query.to(tl.float32) - s * (score * rstd / WIDTH)) + later
            tl.store(_start(DSOURCES, DPARTIAL, index, stacked, size) + offsets, ds, mask)
    tl.store(SUMS + group * WIDTH + col, dquery, mask)
    if WEIGHT is not None:
        tl.store(SUMS + (groups + group) * WIDTH + col, dweight, mask)


@lru_cache(maxsize=256)
def _plan(kernel: Kernel, width: int, device: torch.device) -> tuple[Launch, int]:
    """The launch, and the most programs worth starting for a loop over tokens. Measured on an H100."""
    block, facts = next_power_of_2(width), read_facts(device)
    warps = min(16, max(1, block // 1024))
    stages = 3 if 16 * block < facts.shared_memory else 1  # two float32 rows, each buffered twice
    return kernel.configure(warps, WIDTH=width, BLOCK=block, STAGES=stages), facts.multiprocessors * max(1, 8 // warps)


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _forward(
    options: ResidualOptions, sources: Tensor, partial: Tensor | None, query: Tensor, weight: Tensor | None, dry: bool
) -> tuple[list[Tensor], list[Tensor]]:
    stacked, width, y = sources.shape[0], sources.shape[-1], sources.new_empty(sources.shape[1:])
    rows = y.numel() // width if width else 0
    stats = y.new_empty((rows, stacked + (partial is not None) + 1, 2), dtype=torch.float32)
    if not dry and rows:
        launch, _ = _plan(residual_forward, width, y.device)
        launch(rows, *_dense(sources, partial, query, weight), y, stats, rows, stacked, options.eps)
    return [y, *(passed_on(sources, partial) if options.carry else ())], [stats]


def _backward(
    options: ResidualOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    *inputs, stats = saved
    results: list[Any] = [None if tensor is None else dense_like(tensor) for tensor in inputs]
    stacked, width, rows = inputs[0].shape[0], inputs[0].shape[-1], stats.shape[0]
    if not dry and rows:
        launch, most = _plan(residual_backward, width, stats.device)
        groups = min(rows, most)
        sums, incoming = stats.new_empty(2 * groups * width), _dense(*grads, None, None)[:3]
        launch(groups, *_dense(*inputs), stats, *incoming, *results[:2], sums, rows, stacked, options.eps)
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
