"""The kernels that find a batch's tokens, and move them between its padded rows and the flat ones."""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.launch import Kernel, Launch, ceil_div, next_power_of_2


@Kernel
@triton.jit(do_not_specialize=["rows"])
def take_rows(
    OUT: tl.tensor, SOURCE: tl.tensor, INDEX: tl.tensor, rows: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """out[i] = source[index[i]], or zeros where the index is negative: one read and one write."""
    across = tl.cdiv(width, COLS).to(tl.int32)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLS + tl.arange(0, COLS)[None, :]
    index = tl.load(INDEX + row, row < rows, other=-1)
    values = tl.load(SOURCE + index * width + column, (index >= 0) & (column < width), other=0.0)
    tl.store(OUT + row * width + column, values, (row < rows) & (column < width))


@cache
def _take_plan(width: int) -> tuple[Launch, int, int]:
    """The launch, the rows in a tile, and the tiles across a row."""
    columns = min(1024, next_power_of_2(width))
    return take_rows.configure(4, ROWS=4096 // columns, COLS=columns), 4096 // columns, ceil_div(width, columns)


def take(source: Tensor, index: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Rows of a contiguous `[..., width]`, as a matrix or as `[*shape, width]`."""
    width, rows = source.shape[-1], index.shape[0]
    out, (launch, tile, across) = source.new_empty((*(shape or (rows,)), width)), _take_plan(width)
    launch(ceil_div(rows, tile) * across, out, source, index, rows, width)
    return out


@Kernel
@triton.jit(do_not_specialize=["queries", "length", "row_stride", "query_stride"])
def mask_extents(
    FIRST: tl.tensor, MASK: tl.tensor, queries: tl.tensor, length: tl.tensor, row_stride: tl.tensor,
    query_stride: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Each query's first key. The last keys follow those, and then the counts. It reads the mask once."""
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    mask, inside = MASK + query // length * row_stride + query % length * query_stride, query < queries
    first, last = tl.full([ROWS, COLS], 2**31 - 1, tl.int32), tl.zeros([ROWS, COLS], tl.int32)
    count = tl.zeros([ROWS, COLS], tl.int32)
    for left in range(0, length.to(tl.int32), COLS):
        key = left + tl.arange(0, COLS)[None, :]
        seen = tl.load(mask + key, inside & (key < length), other=0) != 0
        first, last = tl.where(seen, tl.minimum(first, key), first), tl.where(seen, key, last)
        count += seen.to(tl.int32)
    tl.store(FIRST + query, tl.min(first, 1, keep_dims=True), inside)
    tl.store(FIRST + queries + query, tl.max(last, 1, keep_dims=True), inside)
    tl.store(FIRST + 2 * queries + query, tl.sum(count, 1, keep_dims=True), inside)


def extents(mask: Tensor) -> Tensor:
    """From booleans `[rows, length, length]`, as int32 `[3, rows * length]`."""
    mask = mask if mask.stride(2) == 1 else mask.contiguous()
    queries, length = mask.shape[0] * mask.shape[1], mask.shape[1]
    out, launch = mask.new_empty((3, queries), dtype=torch.int32), mask_extents.configure(8, ROWS=16, COLS=256)
    launch(ceil_div(queries, 16), out, mask.view(torch.uint8), queries, length, *mask.stride()[:2])
    return out
