"""The kernel that moves a batch's tokens between its padded rows and the flat ones."""

from collections.abc import Sequence
from functools import cache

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
