"""Grouped products in FP8, on Hopper. ops/fp8/products.py gives the scales' rules."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops import hopper
from fusewright.ops.block.span_products import over_tokens
from fusewright.ops.fp8 import kernels as fp8
from fusewright.ops.fp8 import spans
from fusewright.ops.fp8.products import Scaled, rounded
from fusewright.ops.hopper import split_columns
from fusewright.ops.moe.pipeline import is_transposed
from fusewright.ops.moe.routing import Routing
from fusewright.runtime.launch import Kernel, next_power_of_2

_ROWS = hopper.TILE["ROWS"]
Sides = list[tuple[Scaled, Tensor]]
"""A weight gradient's two operands, each with which of its rows is at each place of the tiles."""


@Kernel
@triton.jit(do_not_specialize=["choices"])
def fp8_experts_tiles(
    ENDS: tl.tensor, CHOICE: tl.tensor, TILES: tl.tensor, STARTS: tl.tensor, ROW: tl.tensor, TOKEN: tl.tensor,
    choices: tl.tensor, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills one tile's part of `Tiles`."""
    tile, each = tl.program_id(0), tl.arange(0, SLOTS)
    ends = tl.load(ENDS + each, each < EXPERTS, 0)
    starts = tl.load(ENDS + each - 1, (each > 0) & (each < EXPERTS), 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    passed = tl.cumsum(tiles, 0)
    if tile == 0:
        tl.store(STARTS + each, passed - tiles, each <= EXPERTS)
    is_mine = (passed - tiles <= tile) & (tile < passed)
    top, end = tl.sum(tl.where(is_mine, starts + (tile - passed + tiles) * ROWS, 0)), tl.sum(tl.where(is_mine, ends, 0))
    tl.store(TILES + 3 * tile, tl.sum(tl.where(is_mine, each, 0)))
    tl.store(TILES + 3 * tile + 1, top)
    tl.store(TILES + 3 * tile + 2, end)
    row, at = top + tl.arange(0, ROWS), tile * ROWS + tl.arange(0, ROWS)
    tl.store(ROW + at, tl.where(row < end, row, -1))
    tl.store(TOKEN + at, tl.where(row < end, tl.load(CHOICE + row, row < end, 0) // choices, -1))


@Kernel
@triton.jit(do_not_specialize=["count"])
def fp8_experts_product(
    A: tl.tensor, B: tl.tensor, FIRST: tl.tensor, SECOND: tl.tensor, TILES: tl.tensor, STARTS: tl.tensor,
    OUT: tl.tensor, count: tl.tensor,
    EXPERTS: tl.constexpr, K: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """out = a @ b[expert].T for `[count, K]` and `[EXPERTS, N, K]`, with a scale for each of their rows.

    Without TILES, out[expert] sums a @ b.T over its tiles of `[count, K, 128]` and `[count, N, 128]`, which have one
    scale each. That sum moves to a total after each 8 tiles, for the reason that `Steps.multiply_exactly` gives.
    """
    ACROSS: tl.constexpr = (N + COLS - 1) // COLS
    DOWN: tl.constexpr = (K + ROWS - 1) // ROWS
    size = count.to(tl.int32)
    if TILES is None:
        a = tl.make_tensor_descriptor(A, [size * K, 128], [128, 1], [ROWS, 128])
        b = tl.make_tensor_descriptor(B, [size * N, 128], [128, 1], [COLS, 128])
        down = EXPERTS * DOWN
    else:
        a = tl.make_tensor_descriptor(A, [size, K], [K, 1], [ROWS, 128])
        b = tl.make_tensor_descriptor(B, [EXPERTS * N, K], [K, 1], [COLS, 128])
        down = tl.load(STARTS + EXPERTS)

    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        band, left = tile // ACROSS, tile % ACROSS * COLS
        if TILES is None:
            expert, top, end, b_top = band // DOWN, band % DOWN * ROWS, K, left
            begin, stop = tl.load(STARTS + expert), tl.load(STARTS + expert + 1)
        else:
            expert, top, end = tl.load(TILES + 3 * band), tl.load(TILES + 3 * band + 1), tl.load(TILES + 3 * band + 2)
            begin, stop, b_top = 0, (K + 127) // 128, expert * N + left
        sums = tl.zeros([ROWS, COLS], tl.float32)
        totals = tl.zeros([ROWS, COLS], tl.bfloat16)
        for step in range(begin, stop):
            if TILES is None:
                sums = tl.dot(a.load([step * K + top, 0]), b.load([step * N + b_top, 0]).T, sums)
                if (step - begin) % 8 == 7:
                    sums += totals
                    totals = sums.to(tl.bfloat16)
                    sums -= totals
            else:
                sums = tl.dot(a.load([top, step * 128]), b.load([b_top, step * 128]).T, sums)
        row, col = top + tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
        if TILES is None:
            sums += totals
            sums, out = sums * tl.load(FIRST) * tl.load(SECOND), OUT + (expert * K + row).to(tl.int64) * N
        else:
            sums = sums * tl.load(FIRST + row, row < end, 0.0) * tl.load(SECOND + b_top + col, left + col < N, 0.0)
            out = OUT + row.to(tl.int64) * N
        halves = split_columns(sums.to(OUT.dtype.element_ty))
        for half in tl.static_range(2):
            at = left + half * (COLS // 2) + tl.arange(0, COLS // 2)[None, :]
            tl.store(out + at, halves[half], (row < end) & (at < N))


class Tiles(NamedTuple):
    """The sorted rows in tiles, of which each expert starts a new one. Operands are turned tile by tile."""

    tiles: Tensor
    """Each one's expert, first row and that expert's end."""
    starts: Tensor
    """Each expert's first tile, then their end."""
    row: Tensor
    """For each place in a tile, or -1 where it is empty."""
    token: Tensor

    @classmethod
    def of(cls, routing: Routing) -> "Tiles":
        ends, experts = routing.ends, len(routing.ends)
        count = min(len(routing.choice), len(routing.choice) // _ROWS + experts)
        self = cls(*map(ends.new_empty, (3 * count, experts + 1, count * _ROWS, count * _ROWS)))
        launch = fp8_experts_tiles.configure(4, EXPERTS=experts, SLOTS=next_power_of_2(experts + 1), ROWS=_ROWS)
        launch(count, ends, routing.choice, *self, routing.place.shape[1])
        return self


def operand(weight: Tensor, largest: Tensor | None = None) -> tuple[Scaled, Tensor]:
    """`[experts, n, k]` for a sum along k, and each expert's largest scale, which spares a pass if it is given."""
    experts, n, k = weight.shape
    stored = (weight.mT if (turns := is_transposed(weight)) else weight).contiguous()
    if largest is None or not turns:
        rows = rounded(fp8.STEPS, stored.flatten(0, 1))
        largest = rows.scales.view(experts, -1).amax(1)
        if not turns:
            return rows, largest
        del rows
    found = Scaled.empty(weight, (experts * n, k))
    fp8.turn(stored.flatten(0, 1), largest.reciprocal()[:, None].expand(-1, k), found.values)
    found.scales.view(experts, n).copy_(largest[:, None])
    return found, largest


def _launch(tiles: Tiles, k: int, n: int, out: Tensor, *pointers: Tensor | None, count: int) -> Tensor:
    sizes = {"EXPERTS": len(tiles.starts) - 1, "K": k, "N": n, "NUM_STAGES": 4 if out.itemsize == 2 else 3}
    launch = fp8_experts_product.configure(8, **sizes, **hopper.TILE)
    hopper.launch_persistent(launch, out.numel() // n, n, *pointers, tiles.starts, out, count)  # type: ignore[arg-type]
    return out


def product(rows: Scaled, weight: Scaled, tiles: Tiles, dtype: torch.dtype) -> Tensor:
    (count, k), n = rows.values.shape, len(weight.scales) // (len(tiles.starts) - 1)
    out, pointers = rows.scales.new_empty((count, n), dtype=dtype), (rows.scales, weight.scales, tiles.tiles)
    return _launch(tiles, k, n, out, rows.values, weight.values, *pointers, count=count)


def _scales(sides: Sides) -> list[Tensor]:
    return [F.pad(side.scales, (0, 1))[index] for side, index in sides]


def outer_product(sides: Sides, tiles: Tiles, dtype: torch.dtype) -> Tensor:
    """Each expert's `first.T @ second`."""
    first, second = _scales(sides)
    factors, turned, count = fp8.STEPS.balance(first, second, False), [], len(tiles.row) // _ROWS
    for (side, index), factor in zip(sides, factors, strict=False):
        turned.append(side.values.new_empty((count * side.values.shape[1], _ROWS)))
        fp8.turn(side.values, factor.view(count, _ROWS), turned[-1], index)
    m, n = [side.values.shape[1] for side, _ in sides]
    out = first.new_empty((len(tiles.starts) - 1, m, n), dtype=dtype)
    return _launch(tiles, m, n, out, *turned, *factors[2:], None, count=count)


def native_outer_product(sides: Sides, tiles: Tiles, dtype: torch.dtype) -> Tensor:
    """The same, with the sorted side read as it lies. The tokens are turned as they are gathered."""
    is_flipped = sides[0][1] is tiles.token
    (rows, _), (tokens, _) = sides[::-1] if is_flipped else sides
    first, second = _scales(sides)
    levels = spans.level_tokens(first, second, starts=tiles.starts)
    turned = tokens.values.new_empty((tokens.values.shape[1], len(tiles.token)))
    fp8.turn(tokens.values, levels.others, turned, tiles.token)
    return over_tokens(rows.values, levels, turned, dtype, is_flipped, experts=(tiles.starts, tiles.tiles))
