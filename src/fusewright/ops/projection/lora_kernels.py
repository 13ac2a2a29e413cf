"""LoRA's thin products, for up to three adapters that read one input.

They read the adapters as they are stored, and round them to the activations' dtype on the way. `LOW` is
`[rows, members, rank]`, with the rank padded by zeros to whole blocks of RANK. A member has `width` columns of the wide
matrix, from `start`. With UP its adapter is `[width, rank]`, and otherwise `[rank, width]`.

Dropout's mask is never stored: each kernel draws it again from two seeds for each member. Every sum has a fixed order.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel_math import dropped
from fusewright.runtime.launch import Kernel

_COUNTS = ["rows", "members", "threshold"]


@triton.jit
def _of(member: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(member == 0, first, tl.where(member == 1, second, third))


@triton.jit
def _place(
    adapter: tl.tensor, column: tl.tensor, thin: tl.tensor, width: tl.tensor, rank: tl.tensor, UP: tl.constexpr
) -> tl.tensor:
    at = column * rank.to(tl.int32) + thin if UP else thin * width.to(tl.int32) + column
    return adapter + at, (column < width) & (thin < rank)


@Kernel
@triton.jit(do_not_specialize=["splits", *_COUNTS])
def lora_narrow(
    SHARES: tl.tensor, WIDE: tl.tensor, FIRST: tl.tensor, SECOND: tl.tensor, THIRD: tl.tensor, SEEDS: tl.tensor,
    splits: tl.tensor, rows: tl.tensor, stride: tl.tensor, members: tl.tensor, rank: tl.tensor,
    start0: tl.tensor, start1: tl.tensor, start2: tl.tensor, width0: tl.tensor, width1: tl.tensor, width2: tl.tensor,
    threshold: tl.tensor, scale: tl.float32,
    UP: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """low = scale · dropout(wide) @ adapter. It reads the wide matrix once, since a tile's members run together.

    A few rows would not fill the GPU, so the columns are split too. SHARES has one LOW in float32 for each split.
    """
    blocks, count = tl.cdiv(rank, RANK).to(tl.int32), splits.to(tl.int32)
    across = blocks * members.to(tl.int32)
    slot, split = tl.program_id(0) % across, tl.program_id(0) // across % count
    member, thin = slot // blocks, slot % blocks * RANK + tl.arange(0, RANK)[None, :]
    row = (tl.program_id(0) // (across * count)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    adapter, width = _of(member, FIRST, SECOND, THIRD), _of(member, width0, width1, width2).to(tl.int32)
    wide, inside = WIDE + _of(member, start0, start1, start2) + row * stride, row < rows
    total = tl.zeros([ROWS, RANK], tl.float32)
    for step in tl.range(split, tl.cdiv(width, COLS), count, num_stages=NUM_STAGES):
        column = step * COLS + tl.arange(0, COLS)
        x = tl.load(wide + column[None, :], inside & (column[None, :] < width), other=0.0)
        if SEEDS is not None:
            x = dropped(x, SEEDS + 2 * member, row, column[None, :], threshold)
        place, exists = _place(adapter, column[:, None], thin, width, rank, UP)
        total = tl.dot(x, tl.load(place, exists, other=0.0).to(x.dtype), total, input_precision="ieee")
    share = SHARES + ((split * rows + row) * across + slot) * RANK
    tl.store(share + tl.arange(0, RANK)[None, :], total * scale, inside)


@Kernel
@triton.jit(do_not_specialize=["splits"])
def lora_sum(LOW: tl.tensor, SHARES: tl.tensor, splits: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, splits.to(tl.int32), 8):
        split = first + tl.arange(0, 8)[:, None]
        total += tl.sum(tl.load(SHARES + split * size + at[None, :], (split < splits) & (at < size), other=0.0), 0)
    tl.store(LOW + at, total, at < size)


@Kernel
@triton.jit(do_not_specialize=_COUNTS)
def lora_widen(
    LOW: tl.tensor, WIDE: tl.tensor, FIRST: tl.tensor, SECOND: tl.tensor, THIRD: tl.tensor, SEEDS: tl.tensor,
    rows: tl.tensor, stride: tl.tensor, members: tl.tensor, rank: tl.tensor,
    start0: tl.tensor, start1: tl.tensor, start2: tl.tensor, width0: tl.tensor, width1: tl.tensor, width2: tl.tensor,
    threshold: tl.tensor, scale: tl.float32,
    UP: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, NUM_STAGES: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:  # fmt: skip
    """wide = scale · dropout(low @ adapter.T), or += if it ADDS. With UP members lie side by side; else they sum."""
    blocks, tile = tl.cdiv(rank, RANK).to(tl.int32), tl.program_id(0)
    tiles0, tiles1 = tl.cdiv(width0, COLS).to(tl.int32), tl.cdiv(width1, COLS).to(tl.int32)
    across = tiles0 + tiles1 + tl.cdiv(width2, COLS).to(tl.int32) if UP else tiles0
    row, tile = (tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tile % across
    first = (tile >= tiles0).to(tl.int32) + (tile >= tiles0 + tiles1).to(tl.int32)
    column = (tile - _of(first, 0, tiles0, tiles0 + tiles1)) * COLS + tl.arange(0, COLS)[None, :]
    width, thin = _of(first, width0, width1, width2).to(tl.int32), tl.arange(0, RANK)
    wide = WIDE + _of(first, start0, start1, start2) + row * stride + column
    if ADDS:
        before = tl.load(wide, (row < rows) & (column < width))
    total = tl.zeros([ROWS, COLS], tl.float32)
    for step in range(0, blocks if UP else blocks * members.to(tl.int32)):
        member, block = first + step // blocks, step % blocks
        low = tl.load(LOW + ((row * members + member) * blocks + block) * RANK + thin[None, :], row < rows, other=0.0)
        adapter = _of(member, FIRST, SECOND, THIRD)
        place, exists = _place(adapter, column, block * RANK + thin[:, None], width, rank, UP)
        adapter_tile = tl.load(place, exists, other=0.0).to(low.dtype)
        if SEEDS is None:
            total = tl.dot(low, adapter_tile, total, input_precision="ieee")
        else:
            part = tl.dot(low, adapter_tile, input_precision="ieee")
            total += dropped(part, SEEDS + 2 * member, row, column, threshold)
    total *= scale
    if ADDS:
        total += before.to(tl.float32)
    tl.store(wide, total, (row < rows) & (column < width))


@Kernel
@triton.jit(do_not_specialize=_COUNTS)
def lora_gradient(
    LOW: tl.tensor, WIDE: tl.tensor, FIRST: tl.tensor, SECOND: tl.tensor, THIRD: tl.tensor, SEEDS: tl.tensor,
    rows: tl.tensor, stride: tl.tensor, members: tl.tensor, rank: tl.tensor,
    start0: tl.tensor, start1: tl.tensor, start2: tl.tensor, width0: tl.tensor, width1: tl.tensor, width2: tl.tensor,
    threshold: tl.tensor, scale: tl.float32,
    UP: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """adapter = scale · dropout(wide).T @ low. The grid spans the widest member."""
    blocks = tl.cdiv(rank, RANK).to(tl.int32)
    across = blocks * members.to(tl.int32)
    slot, left = tl.program_id(0) % across, tl.program_id(0) // across * COLS
    member, column, thin = slot // blocks, left + tl.arange(0, COLS), tl.arange(0, RANK)[None, :]
    width = _of(member, width0, width1, width2).to(tl.int32)
    wide = WIDE + _of(member, start0, start1, start2) + column[None, :]
    total = tl.zeros([COLS, RANK], tl.float32)
    for top in tl.range(0, tl.where(left < width, rows.to(tl.int32), 0), ROWS, num_stages=NUM_STAGES):
        row = (top + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        x = tl.load(wide + row * stride, (row < rows) & (column[None, :] < width), other=0.0)
        if SEEDS is not None:
            x = dropped(x, SEEDS + 2 * member, row, column[None, :], threshold)
        low = tl.load(LOW + (row * across + slot) * RANK + thin, row < rows, other=0.0)
        total = tl.dot(tl.trans(x), low, total, input_precision="ieee")
    adapter = _of(member, FIRST, SECOND, THIRD)
    place, exists = _place(adapter, column[:, None], slot % blocks * RANK + thin, width, rank, UP)
    tl.store(place, total * scale, exists)
