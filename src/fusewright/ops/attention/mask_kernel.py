"""Finds each query's keys in a whole mask."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.launch import Kernel, ceil_div


@Kernel
@triton.jit(do_not_specialize=["queries", "length", "keys", "row_stride", "query_stride"])
def mask_extents(
    FIRST: tl.tensor, MASK: tl.tensor, queries: tl.tensor, length: tl.tensor, keys: tl.tensor,
    row_stride: tl.tensor, query_stride: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Each query's first key. The last keys follow those, and then the counts. It reads the mask once."""
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    mask, inside = MASK + query // length * row_stride + query % length * query_stride, query < queries
    first, last = tl.full([ROWS, COLS], 2**31 - 1, tl.int32), tl.zeros([ROWS, COLS], tl.int32)
    count = tl.zeros([ROWS, COLS], tl.int32)
    for left in range(0, keys.to(tl.int32), COLS):
        key = left + tl.arange(0, COLS)[None, :]
        seen = tl.load(mask + key, inside & (key < keys), other=0) != 0
        first, last = tl.where(seen, tl.minimum(first, key), first), tl.where(seen, key, last)
        count += seen.to(tl.int32)
    tl.store(FIRST + query, tl.min(first, 1, keep_dims=True), inside)
    tl.store(FIRST + queries + query, tl.max(last, 1, keep_dims=True), inside)
    tl.store(FIRST + 2 * queries + query, tl.sum(count, 1, keep_dims=True), inside)


def extents(mask: Tensor) -> Tensor:
    """From booleans `[rows, length, keys]`, as int32 `[3, rows * length]`."""
    mask = mask if mask.stride(2) == 1 else mask.contiguous()
    queries, length = mask.shape[0] * mask.shape[1], mask.shape[1]
    out, launch = mask.new_empty((3, queries), dtype=torch.int32), mask_extents.configure(8, ROWS=16, COLS=256)
    launch(ceil_div(queries, 16), out, mask.view(torch.uint8), queries, length, mask.shape[2], *mask.stride()[:2])
    return out
