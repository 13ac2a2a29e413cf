"""A gated activation between FP8 products. Its backward pass reads three bytes an element, where gate and up take four.

Those are the gated value, which is the next product's operand, and its slopes: its derivatives by gate and by up.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.fp8.kernel_math import store_scales
from fusewright.ops.fp8.kernels import over_rows
from fusewright.ops.fp8.products import Scaled
from fusewright.ops.kernel_math import glu, peak_bits
from fusewright.runtime.launch import Kernel, ceil_div


@Kernel
@triton.jit(do_not_specialize=["rows"])
def fp8_gated(
    PARTS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor, FLOATS: tl.tensor, SLOPES: tl.tensor,
    SLOPE_SCALES: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """activation(gate) · up from `[rows, 2 · WIDTH]`: it reads 4 bytes and writes 1, or 3 with the slopes."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    peak, steepest = tl.zeros([ROWS, 1], tl.int32), tl.zeros([ROWS, 1], tl.int32)
    for writes in tl.static_range(0 if WIDTH > BLOCK else 1, 2):
        for start in range(0, WIDTH, BLOCK):
            col = start + tl.arange(0, BLOCK)[None, :]
            mask, at = (row < rows) & (col < WIDTH), 2 * row * WIDTH + col
            gate, up = tl.load(PARTS + at, mask, 0.0), tl.load(PARTS + at + WIDTH, mask, 0.0)
            gated, by_gate, by_up = glu(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
            if WIDTH <= BLOCK or not writes:
                peak = tl.maximum(peak, peak_bits(gated))
                steepest = tl.maximum(steepest, peak_bits(by_gate, by_up))
            if writes:
                factor = store_scales(SCALES + row, peak, row < rows)
                tl.store(VALUES + row * WIDTH + col, (gated * factor).to(tl.float8e4nv), mask)
                if FLOATS is not None:
                    tl.store(FLOATS + row * WIDTH + col, gated, mask)
                if SLOPES is not None:
                    factor = store_scales(SLOPE_SCALES + row, steepest, row < rows)
                    tl.store(SLOPES + at, (by_gate * factor).to(tl.float8e4nv), mask)
                    tl.store(SLOPES + at + WIDTH, (by_up * factor).to(tl.float8e4nv), mask)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def fp8_chain(
    GRAD: tl.tensor, SLOPES: tl.tensor, SLOPE_SCALES: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor,
    FLOATS: tl.tensor, GATED: tl.tensor, GATED_SCALES: tl.tensor, AGAIN: tl.tensor, DOTS: tl.tensor, LIVE: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, LAYOUT: tl.constexpr,
) -> None:  # fmt: skip
    """grad · slopes, from `[rows, WIDTH]` and the slopes' halves, to LAYOUT: it reads 4 bytes and writes 2."""
    STRIDE: tl.constexpr = WIDTH if LAYOUT == "ungated" else 2 * WIDTH
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < (rows if LIVE is None else tl.load(LIVE))
    scale = tl.load(SLOPE_SCALES + row, live, 0.0)
    peak, dots = tl.zeros([ROWS, 1], tl.int32), tl.zeros([ROWS, 1], tl.float32)
    for writes in tl.static_range(0 if WIDTH > BLOCK else 1, 2):
        for start in range(0, WIDTH, BLOCK):
            col = start + tl.arange(0, BLOCK)[None, :]
            mask, at = live & (col < WIDTH), row * STRIDE + col
            grad = tl.load(GRAD + row * WIDTH + col, mask, 0.0).to(tl.float32)
            first = tl.load(SLOPES + at, mask, 0.0).to(tl.float32) * scale * grad
            second = first
            if LAYOUT != "ungated":
                second = tl.load(SLOPES + at + WIDTH, mask, 0.0).to(tl.float32) * scale * grad
            if writes and GATED is not None:
                gated = tl.load(GATED + row * WIDTH + col, mask, 0.0).to(tl.float32)
                gated *= tl.load(GATED_SCALES + row, live, 0.0)
                if AGAIN is not None:
                    tl.store(AGAIN + row * WIDTH + col, gated, mask)
                else:
                    dots += tl.sum(grad * gated, 1, keep_dims=True)
            if WIDTH <= BLOCK or not writes:
                peak = tl.maximum(peak, peak_bits(first, second))
            if writes:
                factor = store_scales(SCALES + row, peak, row < rows)
                mask = (row < rows) & (col < WIDTH)  # a product over tokens reads past the last expert's end
                if LAYOUT == "interleaved":
                    wide, both = 2 * start + tl.arange(0, 2 * BLOCK)[None, :], tl.interleave(first, second)
                    inside = (row < rows) & (wide < STRIDE)
                    tl.store(VALUES + row * STRIDE + wide, (both * factor).to(tl.float8e4nv), inside)
                else:
                    for half in tl.static_range(STRIDE // WIDTH):
                        tile = second if half else first
                        tl.store(VALUES + at + half * WIDTH, (tile * factor).to(tl.float8e4nv), mask)
                        if FLOATS is not None:
                            tl.store(FLOATS + at + half * WIDTH, tile, mask)
    if DOTS is not None:
        tl.store(DOTS + row, dots, row < rows)


def forward(activation: str, parts: Tensor, with_floats: bool, with_slopes: bool) -> tuple[Scaled, Scaled | None]:
    """The gated value of `[gate | up]`, and its slopes."""
    rows, width = shape = len(parts), parts.shape[1] // 2
    gated = Scaled.empty(parts, shape, parts.new_empty(shape) if with_floats else None)
    slopes = Scaled.empty(parts, parts.shape) if with_slopes else None
    launch, tile = over_rows(fp8_gated, width, ACTIVATION=activation)
    launch(ceil_div(rows, tile), parts, *gated[:3], *(slopes or (None, None))[:2], rows)
    return gated, slopes


def _chain(layout: str, grad: Tensor, slopes: Scaled, found: Scaled, *others: Tensor | None) -> Scaled:
    (rows, width) = grad.shape
    launch, tile = over_rows(fp8_chain, width, LAYOUT=layout)
    launch(ceil_div(rows, tile), grad, *slopes[:2], *found[:3], *others, rows)
    return found


def backward(grad: Tensor, slopes: Scaled, with_floats: bool, gated: Scaled) -> Scaled:
    """The gradient of `[gate | up]`. If `gated` has room for floats, they get its rounded values."""
    found = Scaled.empty(grad, shape := slopes.values.shape, grad.new_empty(shape) if with_floats else None)
    again = (None, None, None) if gated.floats is None else gated[:3]
    return _chain("halves", grad, slopes, found, *again, None, None)


def backward_of_experts(
    layout: str, grad: Tensor, slopes: Scaled, gated: Scaled, live: Tensor
) -> tuple[Scaled, Tensor]:
    """Also each row's sum of `grad * gated`, which is 0 after the first `live[0]` rows."""
    found, dots = Scaled.empty(grad, slopes.values.shape), torch.empty_like(gated.scales)
    return _chain(layout, grad, slopes, found, *gated[:2], None, dots, live), dots
