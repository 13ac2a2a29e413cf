"""`clamped_swiglu`'s triton backend. FP8 tensors travel as bytes."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.clamped.kernel_math import gated, pairs
from fusewright.ops.clamped.reference import FORMATS, RUN, ClampedOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, as_rows, ceil_div

_ROWS, _WARPS, _PROGRAMS_OF_A_MULTIPROCESSOR = 8, 4, 256
_FP8 = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}


@triton.jit
def _number(POINTER: tl.tensor) -> tl.tensor:
    return 1.0 if POINTER is None else tl.load(POINTER).to(tl.float32)


@triton.jit
def _live_rows(LIVE: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return rows if LIVE is None else tl.minimum(tl.maximum(tl.load(LIVE).to(tl.int64), 0), rows)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def clamped_forward(
    X: tl.tensor, INPUT_SCALE: tl.tensor, EXPECTED: tl.tensor, LIVE: tl.tensor, Y: tl.tensor, ABSMAX: tl.tensor,
    CHECKSUM: tl.tensor, rows: tl.tensor, stride: tl.tensor, alpha: tl.float32, limit: tl.float32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, LIMITED: tl.constexpr,
    IN_FP8: tl.constexpr, OUT_FP8: tl.constexpr, LARGEST: tl.constexpr, OVERFLOW: tl.constexpr,
) -> None:  # fmt: skip
    """y = g·σ(αg)·(l + 1) on the live rows of `[rows, WIDTH]`: two reads, one write. The grid loops over the tiles.

    A LARGEST other than 0 saturates. The conversion to FP8 always does, so without that, OVERFLOW becomes NaN first.
    """
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    live = _live_rows(LIVE, rows)
    input_scale, inverse = _number(INPUT_SCALE), 1 / _number(EXPECTED)
    largest, checksum = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS], tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(live, ROWS).to(tl.int32) * ACROSS, tl.num_programs(0)):
        row = (tl.full([], 0, tl.int64) + tile // ACROSS) * ROWS + tl.arange(0, ROWS)[:, None]
        wide, col = tile % ACROSS * 2 * COLS + tl.arange(0, 2 * COLS), tile % ACROSS * COLS + tl.arange(0, COLS)
        x = tl.load(X + row * stride + wide[None, :], (row < live) & (wide < 2 * WIDTH)[None, :], 0)
        if IN_FP8 is not None:
            x = x.to(IN_FP8, bitcast=True)
        gate, up = pairs(x.to(tl.float32) * input_scale)
        y, _gate, _up = gated(gate, up, alpha, limit, 1.0, "silu", LIMITED)
        mask = (row < live) & (col < WIDTH)[None, :]
        if ABSMAX is not None:
            largest = tl.maximum(largest, tl.abs(y), propagate_nan=tl.PropagateNan.ALL)
        if CHECKSUM is not None:
            checksum += tl.xor_sum(tl.where(mask, y.to(tl.int32, bitcast=True), 0), 1)
        y *= inverse
        if LARGEST > 0 and OUT_FP8 is None:
            y = tl.clamp(y, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
        if OUT_FP8 is None:
            tl.store(Y + row * WIDTH + col[None, :], y, mask)
        else:
            if LARGEST == 0:  # not on the bytes afterwards, which ptxas 12.8 miscompiles
                y = tl.where(tl.abs(y) >= OVERFLOW, float("nan"), y)
            bits = y.to(OUT_FP8).to(tl.uint8, bitcast=True)
            # Eight to a thread, as they were read, so that they need not pass through shared memory.
            tl.store(Y + row * WIDTH + tl.max_contiguous(col, 8)[None, :], bits, mask)
    if ABSMAX is not None:  # among the bits NaN is the largest, so it reaches the scale
        tl.atomic_max(ABSMAX, tl.max(largest.to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")
    if CHECKSUM is not None:
        tl.atomic_add(CHECKSUM, tl.sum(checksum.to(tl.int64)).to(tl.int32), sem="relaxed")


@Kernel
@triton.jit(do_not_specialize=["rows"])
def clamped_backward(
    X: tl.tensor, INPUT_SCALE: tl.tensor, EXPECTED: tl.tensor, LIVE: tl.tensor, DY: tl.tensor, DX: tl.tensor,
    rows: tl.tensor, stride: tl.tensor, dy_stride: tl.tensor, alpha: tl.float32, limit: tl.float32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, LIMITED: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """Three reads and two writes. Rows that are not live get zeros."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    left, live = tl.program_id(0) % ACROSS * COLS, row < _live_rows(LIVE, rows)
    wide, col = 2 * left + tl.arange(0, 2 * COLS)[None, :], left + tl.arange(0, COLS)[None, :]
    input_scale, inverse = _number(INPUT_SCALE), 1 / _number(EXPECTED)
    gate, up = pairs(tl.load(X + row * stride + wide, live & (wide < 2 * WIDTH), 0.0).to(tl.float32) * input_scale)
    dy = tl.load(DY + row * dy_stride + col, live & (col < WIDTH), 0.0).to(tl.float32) * (input_scale * inverse)
    y, by_gate, by_up = gated(gate, up, alpha, limit, 1.0, "silu", LIMITED)
    if LARGEST > 0:
        dy = tl.where(tl.abs(y * inverse) > LARGEST, 0.0, dy)
    dx = tl.interleave(dy * by_gate, dy * by_up)
    tl.store(DX + row * (2 * WIDTH) + wide, dx, (row < rows) & (wide < 2 * WIDTH))


def _bytes(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype in _FP8 else x


def _tiling(options: ClampedOptions, x: Tensor) -> tuple[int, dict[str, Any]]:
    width, rows = x.shape[1] // 2, _ROWS * (1 + (x.element_size() == 1))
    largest = FORMATS[options.out_dtype].largest if options.saturate else 0
    constants = {"WIDTH": width, "ROWS": rows, "COLS": RUN, "LIMITED": options.limit > 0, "LARGEST": largest}
    return ceil_div(x.shape[0], rows) * ceil_div(width, RUN), constants


def _forward(
    options: ClampedOptions, x: Tensor, *numbers: Tensor | None, dry: bool
) -> tuple[list[Tensor], list[Tensor]]:
    y = x.new_empty(x.shape[0], x.shape[1] // 2, dtype=options.out_dtype)
    absmax = (x.new_zeros if options.absmax else x.new_empty)((), dtype=torch.int32)
    checksum = (x.new_zeros if options.checksum else x.new_empty)((), dtype=torch.int32)
    if not dry and y.numel():
        (tiles, constants), (rows, stride) = _tiling(options, x), as_rows(_bytes(x))
        overflow = FORMATS[y.dtype].overflow if y.dtype in _FP8 else 0
        launch = clamped_forward.configure(
            _WARPS, IN_FP8=_FP8.get(x.dtype), OUT_FP8=_FP8.get(y.dtype), OVERFLOW=overflow, **constants
        )
        programs = min(tiles, _PROGRAMS_OF_A_MULTIPROCESSOR * read_facts(x.device).multiprocessors)
        statistics = absmax if options.absmax else None, checksum if options.checksum else None
        launch(programs, rows, *numbers, _bytes(y), *statistics, x.shape[0], stride, options.alpha, options.limit)
    return [y, absmax, checksum], []


def _backward(
    options: ClampedOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    x, *numbers = saved
    dx = x.new_empty(x.shape)
    if not dry and dx.numel():
        (tiles, constants), (x, stride), (dy, dy_stride) = _tiling(options, x), as_rows(x), as_rows(grads[0])
        launch = clamped_backward.configure(_WARPS, **constants)
        launch(tiles, x, *numbers, dy, dx, x.shape[0], stride, dy_stride, options.alpha, options.limit)
    return dx, None, None, None


_op = differentiable(
    "clamped_swiglu",
    inputs=4,
    options=ClampedOptions,
    forward=_forward,
    save=lambda inputs, *_: inputs,
    backward=_backward,
)


def clamped_swiglu(options: ClampedOptions, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    y, absmax, checksum = _op(options, *tensors)
    return y, absmax.view(torch.float32), checksum
