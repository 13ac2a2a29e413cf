"""Grouped products. PyTorch's are the faster on Hopper in bfloat16, but elsewhere they wait for the device."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops import hopper
from fusewright.ops.moe.pipeline import is_transposed
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, ceil_div, next_power_of_2

_MOST_GROUPS = 1023
"""Of PyTorch's kernel."""


@Kernel
@triton.jit
def grouped_product(
    A: tl.tensor, B: tl.tensor, ENDS: tl.tensor, OUT: tl.tensor, expert_stride: tl.tensor, stride: tl.tensor,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, K: tl.constexpr, N: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """out = a @ b[expert] for `[rows, K]` and `[EXPERTS, K, N]`. Each expert starts a new tile."""
    ACROSS: tl.constexpr = (N + COLS - 1) // COLS
    tile, each = tl.program_id(0) // ACROSS, tl.arange(0, SLOTS)
    ends = tl.load(ENDS + each, each < EXPERTS, 0)
    starts = tl.load(ENDS + each - 1, (each > 0) & (each < EXPERTS), 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    passed = tl.cumsum(tiles, 0)
    expert = tl.sum((passed <= tile).to(tl.int32))
    if expert >= EXPERTS:
        return
    top = tl.sum(tl.where(each == expert, starts + (tile - passed + tiles) * ROWS, 0))
    row, col = (
        top.to(tl.int64) + tl.arange(0, ROWS)[:, None],
        tl.program_id(0) % ACROSS * COLS + tl.arange(0, COLS)[None, :],
    )
    live, step = row < tl.load(ENDS + expert), tl.arange(0, DEPTH)
    b = B + expert * expert_stride + (col * stride + step[:, None] if TRANSPOSED else step[:, None] * stride + col)
    sums = tl.zeros([ROWS, COLS], tl.float32)
    for start in range(0, K, DEPTH):
        left = tl.load(A + row * K + start + step[None, :], live & (start + step < K)[None, :], 0.0)
        right = tl.load(b + start * (1 if TRANSPOSED else stride), (start + step < K)[:, None] & (col < N), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(OUT + row * N + col, sums, live & (col < N))


@Kernel
@triton.jit
def grouped_outer_product(
    A: tl.tensor, B: tl.tensor, ENDS: tl.tensor, OUT: tl.tensor, M: tl.constexpr, N: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """out[expert] = a.T @ b over that expert's rows of `[rows, M]` and `[rows, N]`."""
    ACROSS: tl.constexpr = (N + COLS - 1) // COLS
    TILES: tl.constexpr = (M + ROWS - 1) // ROWS * ACROSS
    expert, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    m, n = tile // ACROSS * ROWS + tl.arange(0, ROWS), tile % ACROSS * COLS + tl.arange(0, COLS)[None, :]
    end, sums = tl.load(ENDS + expert), tl.zeros([ROWS, COLS], tl.float32)
    for start in range(tl.load(ENDS + expert - 1, expert > 0, 0), end, DEPTH):
        row = (start + tl.arange(0, DEPTH)[:, None]).to(tl.int64)
        left = tl.load(A + row * M + m[None, :], (row < end) & (m < M)[None, :], 0.0)
        right = tl.load(B + row * N + n, (row < end) & (n < N), 0.0)
        sums = tl.dot(tl.trans(left), right, sums, input_precision="ieee")
    tl.store(OUT + (expert.to(tl.int64) * M + m[:, None]) * N + n, sums, (m < M)[:, None] & (n < N))


def _tile(x: Tensor, *widths: int) -> dict[str, Any]:
    if x.element_size() == 4 or any(width % 16 for width in widths):  # a large tile would spill
        return {"warps": 4, "ROWS": 64, "COLS": 64, "DEPTH": 32 if x.element_size() == 4 else 64, "NUM_STAGES": 2}
    if read_facts(x.device).shared_memory < 160 * 1024:
        return {"warps": 4, "ROWS": 128, "COLS": 64, "DEPTH": 64, "NUM_STAGES": 2}
    return {"warps": 8, "ROWS": 128, "COLS": 256, "DEPTH": 64, "NUM_STAGES": 3}


def _suits_pytorch(ends: Tensor, *operands: Tensor) -> bool:
    """On other GPUs it has also been seen to leave an empty expert's gradient unwritten."""
    aligned = all(x.data_ptr() % 16 == 0 and x.shape[-1] % 8 == 0 for x in operands)
    return aligned and ends.shape[0] <= _MOST_GROUPS and hopper.is_hopper_bf16(operands[0])


def product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    transposed = is_transposed(weight)
    weight = weight if transposed or weight.stride(2) == 1 else weight.contiguous()
    (experts, k, n), stride = weight.shape, weight.stride(2 if transposed else 1)
    if (
        _suits_pytorch(ends, rows, weight)
        and stride % 8 == weight.stride(0) % 8 == 0
        and stride >= (k if transposed else n)
    ):
        return torch._grouped_mm(rows, weight, ends)
    out, tile = rows.new_empty(rows.shape[0], n), _tile(rows, k, n, stride)
    launch = grouped_product.configure(
        EXPERTS=experts, SLOTS=next_power_of_2(experts), K=k, N=n, TRANSPOSED=transposed, **tile
    )
    tiles = min(rows.shape[0], rows.shape[0] // tile["ROWS"] + experts)
    launch(tiles * ceil_div(n, tile["COLS"]), rows, weight, ends, out, weight.stride(0), stride)
    return out


def outer_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if _suits_pytorch(ends, left, right):
        return torch._grouped_mm(left.t(), right, ends)
    m, n = left.shape[1], right.shape[1]
    out, tile = left.new_empty(ends.shape[0], m, n), _tile(left, m, n)
    programs = ends.shape[0] * ceil_div(m, tile["ROWS"]) * ceil_div(n, tile["COLS"])
    grouped_outer_product.configure(M=m, N=n, **tile)(programs, left, right, ends, out)
    return out
