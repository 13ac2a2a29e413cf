"""The triton backend. With few tokens the time is that of reading the weights once."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.fp8 import kernels as fp8
from fusewright.ops.fp8.products import E4M3, rounded
from fusewright.ops.int8.kernels.linear import scaled_product
from fusewright.ops.narrow.api import MOST_STREAMED
from fusewright.ops.narrow.reference import NarrowOptions, input_of, width_of
from fusewright.ops.projection.description import FourBit
from fusewright.runtime import settings
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, as_rows, ceil_div, next_power_of_2

_EXPANDED = 4096


@triton.jit
def _levels(stored: tl.tensor) -> tl.tensor:
    """Of int8, or of E4M3, whose fields move to float32's places. That needs no GPU with FP8."""
    if stored.dtype == tl.int8:
        return stored.to(tl.float32)
    else:
        bits = stored.to(tl.int32)
        return ((bits & 128) << 24 | (bits & 127) << 20).to(tl.float32, bitcast=True) * 2.0**120


@Kernel
@triton.jit
def narrow_rows(
    X: tl.tensor, WEIGHT: tl.tensor, SCALES: tl.tensor, BIAS: tl.tensor, CHOSEN: tl.tensor, OUT: tl.tensor,
    x_stride: tl.tensor, OUTPUTS: tl.constexpr, STORED: tl.constexpr, GROUPS: tl.constexpr, EXPERTS: tl.constexpr,
    SHARE: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One result row, from row `row // SHARE` of x and its CHOSEN expert's weights. STORED is a weight row's length."""
    ACROSS: tl.constexpr = (OUTPUTS + COLS - 1) // COLS
    row, col = tl.program_id(0).to(tl.int64) // ACROSS, tl.program_id(0) % ACROSS * COLS + tl.arange(0, COLS)[:, None]
    line, live = col.to(tl.int64), col < OUTPUTS
    if CHOSEN is not None:
        expert = tl.load(CHOSEN + row)
        line, live = line + expert * OUTPUTS, col < tl.where(expert < 0, 0, tl.where(expert < EXPERTS, OUTPUTS, 0))
    x, sums = X + row // SHARE * x_stride, tl.zeros([COLS, DEPTH], tl.float32)
    for start in range(0, STORED, DEPTH):
        at = start + tl.arange(0, DEPTH)[None, :]
        inside = at < STORED if STORED % DEPTH else at >= 0
        stored = tl.load(WEIGHT + line * STORED + at, live & inside, 0)
        if stored.dtype == tl.int32:
            part = tl.zeros([COLS, DEPTH], tl.float32)
            for place in tl.static_range(8):  # a nibble under 2^23's exponent is that float plus itself
                level = (stored >> 4 * place & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 8388616.0
                part += level * tl.load(x + 8 * at + place, inside, 0.0).to(tl.float32)
            sums += part * tl.load(SCALES + line * GROUPS + at // (STORED // GROUPS), live & inside, 0.0).to(tl.float32)
        else:
            sums += _levels(stored) * tl.load(x + at, inside, 0.0).to(tl.float32)
    y = tl.sum(sums, 1, keep_dims=True)
    if WEIGHT.dtype.element_ty != tl.int32:
        y *= tl.load(SCALES + line, live, 0.0).to(tl.float32)
    if BIAS is not None:
        y += tl.load(BIAS + col, live, 0.0).to(tl.float32)
    tl.store(OUT + row * OUTPUTS + col, y, col < OUTPUTS)


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def int4_product(
    X: tl.tensor, WEIGHT: tl.tensor, SCALES: tl.tensor, BIAS: tl.tensor, OUT: tl.tensor, tokens: tl.tensor,
    x_stride: tl.tensor, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, EXACT: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A tile on the tensor cores, with the weights' bytes as the left operand. DEPTH divides a group."""
    down = tl.cdiv(tokens, ROWS)
    row = (tl.program_id(0) % down * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    col = (tl.program_id(0) // down * COLS + tl.arange(0, COLS)[:, None]).to(tl.int64)
    line = tl.minimum(col, OUTPUTS - 1)
    xs = X + tl.minimum(row, tokens - 1)[:, None] * x_stride + tl.arange(0, DEPTH)[None, :]
    weights = WEIGHT + line * (WIDTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
    sums = tl.zeros([COLS, ROWS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        x, pairs = tl.load(xs + start), tl.load(weights + start // 2)
        x = x.to(tl.float32) if EXACT else x
        even, odd = tl.split(tl.reshape(x, [ROWS, DEPTH // 2, 2]))
        part = tl.dot(_nibbles(pairs & 15, x.dtype), even.T, input_precision="ieee")
        part = tl.dot(_nibbles(pairs >> 4, x.dtype), odd.T, part, input_precision="ieee")
        sums += part * tl.load(SCALES + line * GROUPS + start // (WIDTH // GROUPS)).to(tl.float32)
    if BIAS is not None:
        sums += tl.load(BIAS + line).to(tl.float32)
    tl.store(OUT + row[None, :] * OUTPUTS + col, sums, (row < tokens)[None, :] & (col < OUTPUTS))


@triton.jit
def _nibbles(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converting an integer is slow, so it goes into the last bits of a float in which those count ones."""
    if DTYPE == tl.float32:
        return bits.to(tl.float32) - 8.0
    else:
        BASE: tl.constexpr = 0x4300 if DTYPE == tl.bfloat16 else 0x6400
        offset = tl.full([1, 1], BASE + 8, tl.uint16).to(DTYPE, bitcast=True)
        return (bits.to(tl.uint16) | BASE).to(DTYPE, bitcast=True) - offset


@Kernel
@triton.jit(do_not_specialize=["count"])
def narrow_expand(
    OUT: tl.tensor, WEIGHT: tl.tensor, SCALES: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Writes 8-bit weights as floats. `count` is of their rows."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count * WIDTH
    levels = _levels(tl.load(WEIGHT + at, inside, 0))
    tl.store(OUT + at, levels * tl.load(SCALES + at // WIDTH, inside, 0.0).to(tl.float32), inside)


@cache
def _nibble_values(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(-8.0, 8.0, dtype=torch.float32, device=device)


def expanded(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out = weight.new_empty(shape := (weight.shape[0], width_of(weight)), dtype=dtype)
    if weight.dtype is torch.int32:
        FourBit(shape, weight, _nibble_values(out.device), scales, shape[1] // scales.shape[1], low_first=True).write(
            out
        )
    else:
        launch = narrow_expand.configure(4, WIDTH=shape[1], BLOCK=_EXPANDED)
        launch(ceil_div(out.numel(), _EXPANDED), out, weight, scales, shape[0])
    return out


def by_rows(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, chosen: Tensor | None = None, experts: int = 1
) -> Tensor:
    """`[tokens, out]`, or a row for each of the flat `chosen`. x then has a row for each token, or for each choice."""
    (x, stride), outputs, stored = as_rows(x), weight.shape[0] // experts, weight.shape[1]
    tokens = x.numel() // x.shape[-1]
    rows = tokens if chosen is None else chosen.numel()
    depth = min(next_power_of_2(stored), 128 if weight.dtype is torch.int32 else 512)
    cols, warps = (4, 1) if weight.dtype is torch.int32 else (8, 4)
    launch = narrow_rows.configure(
        warps, OUTPUTS=outputs, STORED=stored, GROUPS=scales.shape[1], EXPERTS=experts, SHARE=rows // tokens, COLS=cols,
        DEPTH=depth,
    )  # fmt: skip
    out = x.new_empty((rows, outputs))
    launch(rows * ceil_div(outputs, cols), x, weight, scales, bias, chosen, out, stride)
    return out


def _in_four_bits(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    (tokens, width), outputs, groups = x.shape, weight.shape[0], scales.shape[1]
    depth = min(128, (group := width // groups) & -group)
    if tokens == 1:
        return by_rows(x, weight, scales, bias)
    if tokens > MOST_STREAMED or depth < 32 or (x.dtype is torch.float32 and not settings.current.interpret):
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x, expanded(weight, scales, x.dtype), None if bias is None else bias.to(x.dtype))
    rows, cols = min(64, max(16, next_power_of_2(tokens))), 64 if outputs > 8192 else 32
    stages = 1 if read_facts(x.device).vendor == "amd" else 4  # where Triton 3.6 fails to pipeline this loop
    out = x.new_empty(tokens, outputs)
    launch = int4_product.configure(
        cols // 16, OUTPUTS=outputs, WIDTH=width, GROUPS=groups, EXACT=settings.current.interpret, ROWS=rows, COLS=cols,
        DEPTH=depth, NUM_STAGES=stages,
    )  # fmt: skip
    (x, stride), programs = as_rows(x), ceil_div(tokens, rows) * ceil_div(outputs, cols)
    launch(programs, x, weight.view(torch.uint8), scales, bias, out, tokens, stride)
    return out


def _in_fp8(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    values, row_scales, *_ = rounded(fp8.STEPS, x)
    if len(x) > MOST_STREAMED:
        bias = None if bias is None else bias.to(x.dtype)
        return fp8.STEPS.multiply(values, weight.view(E4M3), row_scales, scales[:, 0].float(), x.dtype, bias)
    out = x.new_empty((len(x), len(weight)))
    scaled_product(out, values, row_scales, 1, weight.view(E4M3), scales[:, 0], bias)
    return out


def linear(options: NarrowOptions, x: Tensor, weight: Tensor, scales: Tensor, bias: Any, other: Any) -> list[Tensor]:
    x, shape = input_of(options, x, other), (*x.shape[:-1], weight.shape[0])
    if not x.numel():
        return [x.new_empty(shape)]
    product = _in_four_bits if weight.dtype is torch.int32 else _in_fp8
    return [
        product(x.reshape(-1, x.shape[-1]), weight, scales, None if bias is None else bias.contiguous()).view(shape)
    ]
