"""The triton backend of FP8 products: the kernels that make their operands. The products are PyTorch's."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.fp8 import reference
from fusewright.ops.fp8.kernel_math import power_of_two, store_scales
from fusewright.ops.fp8.products import ALIGNMENT, Steps
from fusewright.ops.kernel_math import peak_bits
from fusewright.runtime.device import is_hopper
from fusewright.runtime.launch import Kernel, Launch, as_rows, ceil_div, next_power_of_2

_WIDEST, _TILE, _SCALES = 16384, 128, 512
_DEEPEST_ROUGH = 2**15
"""For Hopper's own running sum along a row. At 2^14 terms of either sign, it adds a tenth of E4M3's own error."""
_DEEPEST_ROUGH_WITH_BIAS = 4096
"""For a deeper sum and a small result, cuBLAS 13 has no such kernel."""


@triton.jit
def _stacked(
    FIRST: tl.tensor, SECOND: tl.tensor, THIRD: tl.tensor, top: tl.tensor, second: tl.tensor, third: tl.tensor,
    stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Where row 0 would be, for the matrix that holds row `top`. The other two begin at rows `second` and `third`."""
    if SECOND is not None:
        later = tl.where(top < third, SECOND - second * stride, THIRD - third * stride)
        FIRST = tl.where(top < second, FIRST, later)
    return FIRST


@Kernel
@triton.jit(do_not_specialize=["rows"])
def fp8_rows(
    X: tl.tensor, SECOND: tl.tensor, THIRD: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor, POWERS: tl.tensor,
    PLAIN: tl.tensor, rows: tl.tensor, stride: tl.tensor, second_top: tl.tensor, third_top: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds x: one read and one write. With POWERS it rounds x · powers, and PLAIN gets the scales of x alone."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    X = _stacked(X, SECOND, THIRD, tl.program_id(0) * ROWS, second_top, third_top, stride)
    peak, plain = tl.zeros([ROWS, 1], tl.int32), tl.zeros([ROWS, 1], tl.int32)
    for writes in tl.static_range(0 if WIDTH > BLOCK else 1, 2):
        for start in range(0, WIDTH, BLOCK):
            col = start + tl.arange(0, BLOCK)[None, :]
            mask = (row < rows) & (col < WIDTH)
            x = tl.load(X + row * stride + col, mask, 0.0).to(tl.float32)
            if POWERS is not None:
                plain = tl.maximum(plain, peak_bits(x))
                x *= tl.load(POWERS + col, col < WIDTH, 0.0)
            if WIDTH <= BLOCK or not writes:
                peak = tl.maximum(peak, peak_bits(x))
            if writes:
                x *= store_scales(SCALES + row, peak, row < rows)
                tl.store(VALUES + row * WIDTH + col, x.to(tl.float8e4nv), mask)
    if POWERS is not None:
        store_scales(PLAIN + row, plain, row < rows)


@Kernel
@triton.jit(do_not_specialize=["rows", "matrix_stride", "factor_stride"])
def fp8_turn(
    SOURCE: tl.tensor, SECOND: tl.tensor, THIRD: tl.tensor, FACTORS: tl.tensor, INDEX: tl.tensor, OUT: tl.tensor,
    second_top: tl.tensor, third_top: tl.tensor,
    rows: tl.tensor, matrix_stride: tl.tensor, factor_stride: tl.tensor,
    width: tl.tensor, stride: tl.tensor, depth: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out = (source · factors).T, from `[rows, width]` to `[width, depth]`: one read and one write.

    Further programs take the matrices that follow these.
    """
    across, down = tl.cdiv(width, TILE).to(tl.int32), tl.cdiv(depth, TILE).to(tl.int32)
    matrix = (tl.program_id(0) // (across * down)).to(tl.int64)
    row = (tl.program_id(0) // across % down).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    col = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    SOURCE = _stacked(SOURCE, SECOND, THIRD, tl.program_id(0) // across * TILE, second_top, third_top, stride)
    read = matrix * rows + row
    read = tl.where(row < rows, read, -1) if INDEX is None else tl.load(INDEX + read, row < rows, -1)
    x = tl.load(SOURCE + read * stride + col, (read >= 0) & (col < width), 0.0)
    if FACTORS is not None:
        x = x.to(tl.float32) * tl.load(FACTORS + matrix * matrix_stride + row * factor_stride, row < rows, 0.0)
    tl.store(OUT + (matrix * width + col) * depth + row, x.to(tl.float8e4nv), (row < depth) & (col < width))


@Kernel
@triton.jit
def fp8_largest(
    SCALES: tl.tensor, LARGEST: tl.tensor, FACTOR: tl.tensor, rows: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program writes the largest scale `count` times, and its reciprocal."""
    each, tops = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.int32)
    for start in range(0, rows, BLOCK):
        scales = tl.load(SCALES + start + each, start + each < rows, 0.0)
        tops = tl.maximum(tops, scales.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    top = tl.max(tops).to(tl.float32, bitcast=True)
    tl.store(FACTOR, 1 / top)
    for start in range(0, count, BLOCK):
        tl.store(LARGEST + start + each, top, start + each < count)


@triton.jit
def _exponents(SCALES: tl.tensor, at: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """A NaN's is past any sum of two others."""
    bits = tl.load(SCALES + at, at < rows, 0.0).to(tl.int32, bitcast=True) >> 23 & 255
    return tl.where(bits == 255, 1024, bits - 127)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def fp8_balance(
    FIRST: tl.tensor, SECOND: tl.tensor, TOPS: tl.tensor, LEFT: tl.tensor, RIGHT: tl.tensor, TOTALS: tl.tensor,
    rows: tl.tensor, BLOCK: tl.constexpr, FLOATS: tl.constexpr,
) -> None:  # fmt: skip
    """See products.py. A first launch, without LEFT, finds each block's top. The totals are TOTALS[0] and TOTALS[4]."""
    at, each = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 128)
    own = _exponents(SECOND, at, rows)
    exponents = _exponents(FIRST, at, rows) + own
    if LEFT is None:
        tl.store(TOPS + tl.program_id(0), tl.max(exponents))
    else:
        top, blocks = -252, tl.cdiv(rows, BLOCK).to(tl.int32)
        for start in range(0, blocks, 128):
            top = tl.maximum(top, tl.max(tl.load(TOPS + start + each, start + each < blocks, -252)))
        if tl.program_id(0) == 0:
            tl.store(TOTALS, tl.where(top > 512, float("nan"), power_of_two(top >> 1)))
            tl.store(TOTALS + 4, tl.where(top > 512, float("nan"), power_of_two(top - (top >> 1))))
        gap = tl.maximum(exponents - top, -120)
        right = power_of_two(gap - (gap >> 1))
        tl.store(LEFT + at, power_of_two(gap >> 1), at < rows)
        tl.store(RIGHT + at, right * power_of_two(-own) if FLOATS else right, at < rows)


@lru_cache(maxsize=256)
def over_rows(kernel: Kernel, width: int, **constants: str) -> tuple[Launch, int]:
    """And a program's rows. A row that is wider than BLOCK is read twice, first for its scale."""
    block = next_power_of_2(width) if width <= _WIDEST else _WIDEST // 4
    rows = min(max(1, 4096 // block), ALIGNMENT)
    return kernel.configure(max(8, block // 1024), WIDTH=width, BLOCK=block, ROWS=rows, **constants), rows


def _sources(matrices: Sequence[Tensor], tile: int) -> tuple[Any, int, int, int]:
    """Three pointers, their stride, and the later two's first rows. No tile may reach into two matrices."""
    first, *others = matrices
    if others and all(
        [one.is_contiguous() and one.dtype is first.dtype and not one.shape[0] % tile for one in matrices]
    ):
        second = first.shape[0]
        return (first, others[0], others[-1]), first.shape[1], second, second + others[0].shape[0]
    first, stride = as_rows(torch.cat([*matrices]) if others else first)
    return (first, None, None), stride, 0, 0


def _round(
    matrices: Sequence[Tensor],
    values: Tensor,
    scales: Tensor,
    powers: Tensor | None = None,
    plain: Tensor | None = None,
) -> None:
    rows, width = values.shape
    launch, tile = over_rows(fp8_rows, width)
    pointers, *layout = _sources(matrices, tile)
    launch(ceil_div(rows, tile), *pointers, values, scales, powers, plain, rows, *layout)


def _turn(matrices: Sequence[Tensor], factors: Tensor | None, index: Tensor | None, out: Tensor, *layout: int) -> None:
    (pointers, stride, *tops), width, depth = _sources(matrices, _TILE), matrices[0].shape[1], out.shape[1]
    programs = out.shape[0] // width * ceil_div(depth, _TILE) * ceil_div(width, _TILE)
    fp8_turn.configure(4, TILE=_TILE)(programs, *pointers, factors, index, out, *tops, *layout, width, stride, depth)


def turn(source: Tensor, factors: Tensor | None, out: Tensor, index: Tensor | None = None) -> None:
    """`index` picks the source's rows, with -1 for zeros. Factors of `[matrices, rows]` turn a stack of matrices."""
    layout = (len(source), 0, 0) if factors is None else (factors.shape[-1], factors.stride(0), factors.stride(-1))
    _turn([source], factors, index, out, *layout)


def _turn_weights(matrices: Sequence[Tensor], scales: Tensor, values: Tensor, largest: Tensor) -> None:
    (count, rows), factor = values.shape, scales.new_empty(1)
    fp8_largest.configure(16, BLOCK=8192)(1, scales, largest, factor, rows, count)
    _turn(matrices, factor, None, values, rows, 0, 0)


def _balance(first: Tensor, second: Tensor, is_floats: bool) -> list[Tensor]:
    left, right, totals = torch.empty_like(first), torch.empty_like(first), first.new_empty(8)
    tops = first.new_empty(ceil_div(len(first), _SCALES), dtype=torch.int32)
    for results in ((None, None, None), (left, right, totals)):
        fp8_balance.configure(4, BLOCK=_SCALES, FLOATS=is_floats)(len(tops), first, second, tops, *results, len(first))
    return [left, right, totals[0], totals[4]]  # cuBLAS wants each on 16 bytes


@cache
def _writes_any_dtype(device: torch.device) -> bool:
    """With a scale for each row. Elsewhere PyTorch takes a kernel of its own, and not cuBLAS's."""
    return is_hopper(device) and tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)


def _multiply(
    is_rough: bool, a: Tensor, b: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype, bias: Any
) -> Any:
    if a.is_cpu:  # in Triton's interpreter
        return reference.multiply(a, b, first, second, dtype, bias)
    scales = (first[:, None], second[None]) if first.dim() else (first, second)
    direct = dtype if not first.dim() or _writes_any_dtype(a.device) else torch.bfloat16
    if dtype is not torch.bfloat16 and (bias is not None or direct is not dtype):
        out = _multiply(is_rough, a, b, first, second, direct, None).to(dtype)
        return out if bias is None else out.add_(bias)
    is_rough &= a.shape[1] <= (_DEEPEST_ROUGH if bias is None else _DEEPEST_ROUGH_WITH_BIAS)
    return torch._scaled_mm(a, b.t(), *scales, bias, None, dtype, is_rough)


STEPS = Steps(_round, _turn_weights, turn, _balance, partial(_multiply, True), partial(_multiply, False))
