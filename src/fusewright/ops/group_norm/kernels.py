"""GroupNorm's triton backend.

One program takes one group of one sample, in tiles of channels by positions. It reads the group twice. The second
pass runs backwards, through what L2 still holds, so that memory sees each tensor once.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.group_norm.reference import GroupOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.launch import Kernel, Launch, contiguous, next_power_of_2

_SMALL, _LARGE = (8192, 8), {"forward": (16384, 16), "backward": (32768, 16)}
"""A tile's elements and warps, measured on an H100. A large tile leaves fewer groups in flight to share L2."""


@triton.jit
def _vector(POINTER: tl.tensor, channel: tl.tensor, live: tl.tensor, OTHERWISE: tl.constexpr) -> tl.tensor:
    return OTHERWISE if POINTER is None else tl.load(POINTER + channel, live, 0.0).to(tl.float32)


@triton.jit
def _tile(
    index: tl.tensor, across: tl.tensor, positions: tl.tensor,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row, col = index // across * ROWS + tl.arange(0, ROWS)[:, None], index % across * COLS + tl.arange(0, COLS)[None, :]
    return row, row * positions + col, (row < CHANNELS) & (col < positions)


@Kernel
@triton.jit
def group_norm_forward(
    X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, Y: tl.tensor, STATS: tl.tensor, positions: tl.tensor,
    eps: tl.float32, GROUPS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """y = (x - mean) / sqrt(variance + eps) · weight + bias, for a group of `[CHANNELS, positions]`."""
    group, across = tl.program_id(0).to(tl.int64), tl.cdiv(positions, COLS).to(tl.int32)
    count, tiles = CHANNELS * positions, tl.cdiv(CHANNELS, ROWS) * across
    inputs, first = X + group * count, group % GROUPS * CHANNELS
    # Welford's update, with each tile as one sample.
    seen, mean, squares = 0.0, 0.0, 0.0
    for index in range(tiles):
        _row, at, mask = _tile(index, across, positions, CHANNELS, ROWS, COLS)
        x = tl.load(inputs + at, mask, 0.0, eviction_policy="evict_last").to(tl.float32)
        height = tl.minimum(CHANNELS - index // across * ROWS, ROWS)
        size = (height * tl.minimum(positions - index % across * COLS, COLS)).to(tl.float32)
        own = tl.sum(x) / size
        centred, gap = tl.where(mask, x - own, 0.0), own - mean
        squares += tl.sum(centred * centred) + gap * gap * (seen * size / (seen + size))
        seen += size
        mean += gap * (size / seen)
    inverse = tl.rsqrt(squares / seen + eps)
    tl.store(STATS + 2 * group, mean)
    tl.store(STATS + 2 * group + 1, inverse)
    for back in range(tiles):
        row, at, mask = _tile(tiles - 1 - back, across, positions, CHANNELS, ROWS, COLS)
        x = tl.load(inputs + at, mask, eviction_policy="evict_first").to(tl.float32)
        scale, shift = (
            inverse * _vector(WEIGHT, first + row, row < CHANNELS, 1.0),
            _vector(BIAS, first + row, row < CHANNELS, 0.0),
        )
        tl.store(Y + group * count + at, (x - mean) * scale + shift, mask, eviction_policy="evict_first")


@Kernel
@triton.jit
def group_norm_backward(
    X: tl.tensor, WEIGHT: tl.tensor, STATS: tl.tensor, DY: tl.tensor, DX: tl.tensor, SUMS: tl.tensor,
    positions: tl.tensor, GROUPS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """With n the normalised x and g = dy · weight: dx = (g - mean(g) - n · mean(g·n)) / deviation.

    SUMS, `[batch, channels, 2]`, gets each channel's Σ dy·n and Σ dy.
    """
    group, across = tl.program_id(0).to(tl.int64), tl.cdiv(positions, COLS).to(tl.int32)
    count, down = CHANNELS * positions, tl.cdiv(CHANNELS, ROWS)
    inputs, grads, first = X + group * count, DY + group * count, group % GROUPS * CHANNELS
    mean, inverse = tl.load(STATS + 2 * group), tl.load(STATS + 2 * group + 1)
    alongs, totals = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    for band in range(down):
        along, total = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
        for step in range(across):
            _row, at, mask = _tile(band * across + step, across, positions, CHANNELS, ROWS, COLS)
            x = tl.load(inputs + at, mask, 0.0, eviction_policy="evict_last").to(tl.float32)
            dy = tl.load(grads + at, mask, 0.0, eviction_policy="evict_last").to(tl.float32)
            along += tl.sum(dy * (x - mean), 1, keep_dims=True) * inverse
            total += tl.sum(dy, 1, keep_dims=True)
        channel = band * ROWS + tl.arange(0, ROWS)[:, None]
        tl.store(SUMS + 2 * (group * CHANNELS + channel), along, channel < CHANNELS)
        tl.store(SUMS + 2 * (group * CHANNELS + channel) + 1, total, channel < CHANNELS)
        weight = _vector(WEIGHT, first + channel, channel < CHANNELS, 1.0)
        alongs, totals = alongs + along * weight, totals + total * weight
    if DX is not None:
        slope, level = tl.sum(alongs) * inverse / count, tl.sum(totals) / count
        for back in range(down * across):
            row, at, mask = _tile(down * across - 1 - back, across, positions, CHANNELS, ROWS, COLS)
            x = tl.load(inputs + at, mask, eviction_policy="evict_first").to(tl.float32)
            dy = tl.load(grads + at, mask, eviction_policy="evict_first").to(tl.float32)
            dx = (dy * _vector(WEIGHT, first + row, row < CHANNELS, 1.0) - level - (x - mean) * slope) * inverse
            tl.store(DX + group * count + at, dx, mask, eviction_policy="evict_first")


def _configure(kernel: Kernel, direction: str, options: GroupOptions, x: Tensor) -> Launch:
    """The positions fall into one of four classes, so that a length that varies compiles little."""
    channels, positions = x.shape[1] // options.groups, x.shape[2]
    columns = 64 if positions <= 256 else 1024 if positions < 4096 else 4096 if positions < 16384 else 16384
    most, warps = _LARGE[direction] if channels * columns >= 32768 or columns == 16384 else _SMALL
    rows = min(next_power_of_2(channels), max(1, most // columns))
    warps = max(1, min(warps, rows * columns // 512))
    return kernel.configure(warps, GROUPS=options.groups, CHANNELS=channels, ROWS=rows, COLS=columns)


def _forward(
    options: GroupOptions, x: Tensor, weight: Tensor | None, bias: Tensor | None, dry: bool
) -> tuple[list[Tensor], list[Tensor]]:
    groups = x.shape[0] * options.groups
    y, stats = x.new_empty(x.shape), x.new_empty(groups, 2, dtype=torch.float32)
    if not dry and x.numel():
        launch = _configure(group_norm_forward, "forward", options, x)
        launch(groups, *contiguous(x, weight, bias), y, stats, x.shape[2], options.eps)
    return [y], [stats]


def _backward(
    options: GroupOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    x, weight, bias, stats = saved
    dx = x.new_empty(x.shape) if needs[0] else None
    sums = (stats.new_empty if x.numel() else stats.new_zeros)(*x.shape[:2], 2)
    if not dry and x.numel():
        launch = _configure(group_norm_backward, "backward", options, x)
        launch(stats.shape[0], *contiguous(x, weight), stats, grads[0].contiguous(), dx, sums, x.shape[2])
    totals = sums.sum(0).unbind(1) if needs[1] or needs[2] else (stats, stats)
    return dx, *(
        total.to(vector.dtype, memory_format=torch.contiguous_format, copy=True) if needed else None
        for total, vector, needed in zip(totals, (weight, bias), needs[1:], strict=True)
    )


group_norm = differentiable(
    "group_norm",
    inputs=3,
    options=GroupOptions,
    forward=_forward,
    save=lambda inputs, outputs, extras: (*inputs, *extras),
    backward=_backward,
)
