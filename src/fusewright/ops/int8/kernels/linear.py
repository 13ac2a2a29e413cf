"""The int8 product, with scales, bias, SiLU and requantisation in its epilogue."""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops import hopper
from fusewright.ops.hopper import split_columns, tile_position
from fusewright.ops.int8 import tuning
from fusewright.ops.int8.kernels.rounding import quantize
from fusewright.ops.int8.kernels.rows import rows
from fusewright.ops.int8.reference import LinearOptions, RowOptions
from fusewright.ops.int8.scales import stride_of
from fusewright.ops.int8.tiles import Tile
from fusewright.ops.kernel_math import activate
from fusewright.runtime.launch import Kernel, Launch, as_rows, ceil_div


@triton.jit
def _finish(
    sums: tl.tensor, top: tl.tensor, left: tl.tensor, OUT: tl.tensor, X_SCALE: tl.tensor, WEIGHT_SCALE: tl.tensor,
    BIAS: tl.tensor, OUT_SCALE: tl.tensor, tokens: tl.tensor, OUTPUTS: tl.constexpr,
    X_SCALES: tl.constexpr, WEIGHT_SCALES: tl.constexpr, SILU: tl.constexpr,
) -> None:  # fmt: skip
    """X_SCALES and WEIGHT_SCALES are the scales' strides."""
    row = top.to(tl.int64) + tl.arange(0, sums.shape[0])[:, None]
    col = left.to(tl.int64) + tl.arange(0, sums.shape[1])[None, :]
    y = sums.to(tl.float32) * tl.load(X_SCALE + row * X_SCALES, row < tokens, 0.0).to(tl.float32)
    y *= tl.load(WEIGHT_SCALE + col * WEIGHT_SCALES, col < OUTPUTS, 0.0).to(tl.float32)
    if BIAS is not None:
        y += tl.load(BIAS + col, col < OUTPUTS, 0.0).to(tl.float32)
    if SILU:
        y, _ = activate(y, "silu")
    if OUT_SCALE is not None:
        y = quantize(y, tl.load(OUT_SCALE).to(tl.float32))
    tl.store(OUT + row * OUTPUTS + col, y, (row < tokens) & (col < OUTPUTS))


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def int8_product(
    X: tl.tensor, WEIGHT: tl.tensor, OUT: tl.tensor, X_SCALE: tl.tensor, WEIGHT_SCALE: tl.tensor, BIAS: tl.tensor,
    OUT_SCALE: tl.tensor, tokens: tl.tensor, x_stride: tl.tensor, weight_stride: tl.tensor,
    OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, X_SCALES: tl.constexpr, WEIGHT_SCALES: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, NUM_STAGES: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of `[tokens, WIDTH] @ [OUTPUTS, WIDTH].T`, in int8 or FP8. Rows past an edge repeat the last."""
    top, left = tile_position(tl.program_id(0), tl.cdiv(tokens, ROWS), (OUTPUTS + COLS - 1) // COLS)
    top, left = top * ROWS, left * COLS
    step = tl.arange(0, DEPTH)[None, :]
    xs = X + tl.minimum(top + tl.arange(0, ROWS), tokens - 1)[:, None] * x_stride + step
    weights = WEIGHT + tl.minimum(left + tl.arange(0, COLS), OUTPUTS - 1)[:, None] * weight_stride + step
    sums = tl.zeros(
        [COLS, ROWS] if TRANSPOSED else [ROWS, COLS], tl.int32 if X.dtype.element_ty == tl.int8 else tl.float32
    )
    for start in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            x, weight = tl.load(xs + start), tl.load(weights + start)
        else:
            x, weight = (
                tl.load(xs + start, step < WIDTH - start, 0.0),
                tl.load(weights + start, step < WIDTH - start, 0.0),
            )
        if TRANSPOSED:
            sums = tl.dot(weight, x.T, sums, out_dtype=sums.dtype)
        else:
            sums = tl.dot(x, weight.T, sums, out_dtype=sums.dtype)
    _finish(
        sums.T if TRANSPOSED else sums, top, left, OUT, X_SCALE, WEIGHT_SCALE, BIAS, OUT_SCALE, tokens,
        OUTPUTS, X_SCALES, WEIGHT_SCALES, SILU,
    )  # fmt: skip


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def int8_persistent_product(
    X: tl.tensor, WEIGHT: tl.tensor, OUT: tl.tensor, X_SCALE: tl.tensor, WEIGHT_SCALE: tl.tensor, BIAS: tl.tensor,
    OUT_SCALE: tl.tensor, tokens: tl.tensor, x_stride: tl.tensor, weight_stride: tl.tensor,
    OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, X_SCALES: tl.constexpr, WEIGHT_SCALES: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The same product through the copy engine, by programs that each walk over many tiles."""
    count = tokens.to(tl.int32)
    xs = tl.make_tensor_descriptor(X, [count, WIDTH], [x_stride, 1], [ROWS, DEPTH])
    weights = tl.make_tensor_descriptor(WEIGHT, [OUTPUTS, WIDTH], [weight_stride, 1], [COLS, DEPTH])
    ACROSS: tl.constexpr = (OUTPUTS + COLS - 1) // COLS
    down = tl.cdiv(count, ROWS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        top, left = tile_position(tile, down, ACROSS)
        top, left = top * ROWS, left * COLS
        sums = tl.zeros([ROWS, COLS], tl.int32)
        for start in range(0, WIDTH, DEPTH):
            sums = tl.dot(xs.load([top, start]), weights.load([left, start]).T, sums, out_dtype=tl.int32)
        halves = split_columns(sums)
        for half in tl.static_range(2):
            _finish(
                halves[half], top, left + half * (COLS // 2), OUT, X_SCALE, WEIGHT_SCALE, BIAS, OUT_SCALE, tokens,
                OUTPUTS, X_SCALES, WEIGHT_SCALES, SILU,
            )  # fmt: skip


@cache
def _launch(tile: Tile, outputs: int, width: int, x_scales: int, weight_scales: int, silu: bool) -> Launch:
    constants = {"OUTPUTS": outputs, "WIDTH": width, "X_SCALES": x_scales, "WEIGHT_SCALES": weight_scales, "SILU": silu}
    constants |= {"ROWS": tile.tokens, "COLS": tile.outputs, "DEPTH": tile.depth, "NUM_STAGES": tile.stages}
    if tile.form == "persistent":
        return int8_persistent_product.configure(tile.warps, **constants)
    return int8_product.configure(tile.warps, **constants, TRANSPOSED=tile.form == "transposed")


def linear(
    options: LinearOptions,
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_scale: Tensor | None,
) -> list[Tensor]:
    out = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=options.out_dtype)
    if not out.numel():
        return [out]
    dynamic = x_scale is None and not options.per_tensor
    if x.dtype is not torch.int8:
        x, *found = rows(RowOptions("plain", per_tensor=options.per_tensor), x, None, None, None, x_scale)
        x_scale = found[0] if found else x_scale
    assert x_scale is not None
    scaled_product(
        out, x, x_scale, 1 if dynamic else stride_of(x_scale), weight, weight_scale, bias, out_scale, options.silu
    )
    return [out]


def scaled_product(
    out: Tensor, x: Tensor, x_scale: Tensor, scale_stride: int, weight: Tensor, weight_scale: Tensor,
    bias: Tensor | None, out_scale: Tensor | None = None, silu: bool = False,
) -> None:  # fmt: skip
    """Of 8-bit operands."""
    (n, k), m = weight.shape, math.prod(x.shape[:-1])
    (x, x_stride), (weight, weight_stride) = as_rows(x), as_rows(weight)
    aligned = (k | x_stride | weight_stride | x.data_ptr() | weight.data_ptr()) % 16 == 0
    tile = tuning.plan(m, n, x.device).triton if aligned else tuning.UNALIGNED
    if tile.form == "persistent" and not tuning.suits_hopper(x, weight):
        tile = tile._replace(form="plain")
    launch = _launch(tile, n, k, scale_stride, stride_of(weight_scale), silu)
    bias = None if bias is None else bias.contiguous()
    args = (x, weight, out, x_scale, weight_scale, bias, out_scale, m, x_stride, weight_stride)
    if tile.form == "persistent":
        hopper.launch_persistent(launch, m, n, *args)
    else:
        launch(ceil_div(m, tile.tokens) * ceil_div(n, tile.outputs), *args)
