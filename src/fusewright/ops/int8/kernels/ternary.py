"""Int8 rows times two-bit weights, which are unpacked in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.hopper import tile_position
from fusewright.ops.int8.reference import TernaryOptions
from fusewright.ops.int8.tiles import Tile
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, as_rows, ceil_div

_FEW, _MANY = Tile(32, 64, 128, 4, 3), Tile(128, 128, 64, 4, 2)
"""For up to 64 tokens, and for more. The depth counts packed rows."""
_ELSEWHERE = Tile(64, 64, 32, 4, 3)
"""Where shared memory is smaller than Hopper's. Not measured."""


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def ternary_product(
    X: tl.tensor, PACKED: tl.tensor, OUT: tl.tensor, tokens: tl.tensor, x_stride: tl.tensor, packed_stride: tl.tensor,
    OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of `[tokens, WIDTH] @ [WIDTH, OUTPUTS]`. Each packed byte is read once, and serves four quarters of x.

    It computes the transpose, because only the tensor cores' left operand can come from registers.
    """
    QUARTER: tl.constexpr = (WIDTH + 3) // 4
    top, left = tile_position(tl.program_id(0), tl.cdiv(tokens, ROWS), (OUTPUTS + COLS - 1) // COLS)
    row = top * ROWS + tl.arange(0, ROWS)[None, :]
    col = left * COLS + tl.arange(0, COLS)[:, None]
    sums = tl.zeros([COLS, ROWS], tl.int32)
    for start in range(0, QUARTER, DEPTH):
        step = start + tl.arange(0, DEPTH)
        codes = tl.load(PACKED + step[None, :] * packed_stride + col, (step[None, :] < QUARTER) & (col < OUTPUTS), 0)
        for quarter in tl.static_range(4):
            inside = (step[:, None] < QUARTER) & (step[:, None] < WIDTH - quarter * QUARTER) & (row < tokens)
            x = tl.load(X + row * x_stride + quarter * QUARTER + step[:, None], inside, 0)
            weight = ((codes >> 2 * quarter) & 3).to(tl.int8) - 1
            sums = tl.dot(weight, x, sums, out_dtype=tl.int32)
    tl.store(OUT + row * OUTPUTS + col, sums, (row < tokens) & (col < OUTPUTS))


def ternary_matmul(options: TernaryOptions, x: Tensor, packed: Tensor) -> list[Tensor]:
    n = packed.shape[1]
    out = x.new_empty((*x.shape[:-1], n), dtype=torch.int32)
    if m := out.numel() // max(n, 1):
        (x, x_stride), (packed, packed_stride) = as_rows(x), as_rows(packed)
        roomy = read_facts(x.device).shared_memory >= 2**17 + 2**16
        rows, cols, depth, warps, stages, _ = (_FEW if m <= 64 else _MANY) if roomy else _ELSEWHERE
        launch = ternary_product.configure(
            warps, OUTPUTS=n, WIDTH=options.depth, ROWS=rows, COLS=cols, DEPTH=depth, NUM_STAGES=stages
        )
        launch(ceil_div(m, rows) * ceil_div(n, cols), x, packed, out, m, x_stride, packed_stride)
    return [out]
