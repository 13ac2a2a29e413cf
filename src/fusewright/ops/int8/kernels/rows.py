"""Rows of floats to int8, through a norm or SwiGLU."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.int8.kernels.rounding import quantize, scale_of
from fusewright.ops.int8.reference import RowOptions, row_scales, tensor_scale
from fusewright.ops.int8.scales import stride_of
from fusewright.ops.kernel_math import activate, peak_bits
from fusewright.runtime import settings
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, Launch, as_rows, ceil_div, next_power_of_2

_THREAD_ELEMENTS = {"plain": 32, "rms_norm": 32, "layer_norm": 64, "swiglu": 16}


@triton.jit
def _read(xs: tl.tensor, ups: tl.tensor, col: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    x = tl.load(xs + col, mask, 0.0).to(tl.float32)
    if KIND == "swiglu":
        up = tl.load(ups + col, mask, 0.0).to(tl.float32)
        x, _ = activate(x, "silu")
        x *= up
    return x


@triton.jit
def _normalize(
    x: tl.tensor, mean: tl.tensor, inverse: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, offset: tl.tensor,
    col: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if KIND == "layer_norm":
        x = tl.where(col < WIDTH, x - mean, 0.0)
    if KIND == "layer_norm" or KIND == "rms_norm":
        x *= inverse
    if WEIGHT is not None:
        x *= tl.load(WEIGHT + col, col < WIDTH, 0.0).to(tl.float32) + offset
    if BIAS is not None:
        x += tl.load(BIAS + col, col < WIDTH, 0.0).to(tl.float32)
    return x


@Kernel
@triton.jit(do_not_specialize=["rows"])
def quantize_rows(
    X: tl.tensor, UP: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor,
    rows: tl.tensor, x_stride: tl.tensor, up_stride: tl.tensor, scale_stride: tl.tensor,
    eps: tl.float32, offset: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, KIND: tl.constexpr, DYNAMIC: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """values = Q(f(x), scale) on `[rows, WIDTH]`: one read of the inputs, and one byte written for each element.

    SCALES is written if DYNAMIC, else read. A row's first BLOCK elements stay in registers. Any others are read again
    for each statistic, from the cache. With OVERLAP, a native product that follows starts to fetch its weights.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, BLOCK)[None, :]
    live = row < rows
    xs = X + row * x_stride
    ups = xs if UP is None else UP + row * up_stride
    x = _read(xs, ups, col, live & (col < WIDTH), KIND)

    mean = tl.zeros([ROWS, 1], tl.float32)
    inverse = mean
    if KIND == "layer_norm":
        mean = tl.sum(x, 1, keep_dims=True)
        for start in range(BLOCK, WIDTH, BLOCK):
            mean += tl.sum(_read(xs, ups, start + col, live & (start + col < WIDTH), KIND), 1, keep_dims=True)
        mean = tl.div_rn(mean, tl.full([], WIDTH, tl.float32))
    if KIND == "layer_norm" or KIND == "rms_norm":
        centred = tl.where(col < WIDTH, x - mean, 0.0)
        squares = tl.sum(centred * centred, 1, keep_dims=True)
        for start in range(BLOCK, WIDTH, BLOCK):
            more = _read(xs, ups, start + col, live & (start + col < WIDTH), KIND)
            more = tl.where(start + col < WIDTH, more - mean, 0.0)
            squares += tl.sum(more * more, 1, keep_dims=True)
        inverse = tl.rsqrt(squares / WIDTH + eps)
    x = _normalize(x, mean, inverse, WEIGHT, BIAS, offset, col, WIDTH, KIND)

    if DYNAMIC:
        bits = peak_bits(x)
        for start in range(BLOCK, WIDTH, BLOCK):
            more = _read(xs, ups, start + col, live & (start + col < WIDTH), KIND)
            more = _normalize(more, mean, inverse, WEIGHT, BIAS, offset, start + col, WIDTH, KIND)
            bits = tl.maximum(bits, peak_bits(more))
        scale = scale_of(bits)
        tl.store(SCALES + row, scale, live)
    else:
        scale = tl.load(SCALES + row * scale_stride, live, 1.0).to(tl.float32)

    tl.store(VALUES + row * WIDTH + col, quantize(x, scale, DYNAMIC), live & (col < WIDTH))
    for start in range(BLOCK, WIDTH, BLOCK):
        more = _read(xs, ups, start + col, live & (start + col < WIDTH), KIND)
        more = _normalize(more, mean, inverse, WEIGHT, BIAS, offset, start + col, WIDTH, KIND)
        tl.store(VALUES + row * WIDTH + start + col, quantize(more, scale, DYNAMIC), live & (start + col < WIDTH))


@lru_cache(maxsize=256)
def _plan(kind: str, width: int, dynamic: bool, device: torch.device) -> tuple[Launch, int]:
    """The launch, and the rows in its tile."""
    block = min(next_power_of_2(width), 16384)
    tile_rows, warps = max(1, 2048 // block), max(2, block // 32 // _THREAD_ELEMENTS[kind])
    overlap = (read_facts(device).capability or (0, 0)) >= (9, 0) and not settings.current.interpret
    launch = quantize_rows.configure(
        warps, WIDTH=width, BLOCK=block, ROWS=tile_rows, KIND=kind, DYNAMIC=dynamic, OVERLAP=overlap
    )
    return launch, tile_rows


def rows(
    options: RowOptions, x: Tensor, up: Tensor | None, weight: Tensor | None, bias: Tensor | None, scale: Tensor | None
) -> list[Tensor]:
    packed = options.kind == "swiglu" and up is None
    width = x.shape[-1] // 2 if packed else x.shape[-1]
    values = x.new_empty((*x.shape[:-1], width), dtype=torch.int8)
    count = values.numel() // max(width, 1)
    if scale is not None:
        scales = scale
    elif options.per_tensor:
        scales = tensor_scale(x)
    else:
        scales = x.new_empty(count, dtype=torch.float32) if count else row_scales(x)
    if count:
        x, x_stride = as_rows(x)
        up, up_stride = (x[..., width:], x_stride) if packed else (None, 0) if up is None else as_rows(up)
        weight, bias = None if weight is None else weight.contiguous(), None if bias is None else bias.contiguous()
        launch, tile_rows = _plan(options.kind, width, scale is None and not options.per_tensor, x.device)
        scalars = count, x_stride, up_stride, stride_of(scales), options.eps, options.offset
        launch(ceil_div(count, tile_rows), x, up, weight, bias, values, scales, *scalars)
    return [values] if scale is not None else [values, scales]
