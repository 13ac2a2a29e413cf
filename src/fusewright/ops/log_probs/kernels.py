"""The triton backend of `linear_log_probs`: a pass over each tile that cuBLAS has made, or Hopper's fused products."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops import hopper
from fusewright.ops.head.chunks import project
from fusewright.ops.head.distribution import distribution
from fusewright.ops.head.tiles import Running, SplitOptions, Tile, TileSteps, Upstream, tiled_split
from fusewright.ops.kernel_math import exp
from fusewright.ops.log_probs import product_kernels
from fusewright.ops.log_probs.tile_math import LOW, gradient, summarise
from fusewright.runtime.launch import Kernel, ceil_div

_BLOCK = {"ROWS": 4, "COLS": 1024}
_PICKED = tl.constexpr(-2)
"""The bits that mark a picked logit in a tile. In every dtype they are a NaN that no product gives."""


@triton.jit
def _read_block(
    LOGITS: tl.tensor, tokens: tl.tensor, width: tl.tensor, stride: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """It may read into a row's padding, which keeps the accesses 16 bytes wide."""
    across = tl.cdiv(width.to(tl.int32), COLS)
    row, left = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across * COLS
    col = left + tl.arange(0, COLS)[None, :]
    pointers, mask = LOGITS + row[:, None] * stride + col, (row < tokens)[:, None] & (col < stride)
    return tl.load(pointers, mask, 0.0), pointers, mask, row, left, col


@Kernel
@triton.jit(do_not_specialize=["tokens", "width"])
def log_probs_summarise(
    LOGITS: tl.tensor, CLASS_WEIGHT: tl.tensor, PARTS: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, stride: tl.tensor, scale: tl.float32, softcap: tl.float32,
    ROWS: tl.constexpr, COLS: tl.constexpr,
    SCALED: tl.constexpr, CAPPED: tl.constexpr, ENTROPY: tl.constexpr, TOTAL: tl.constexpr, TOP1: tl.constexpr,
) -> None:  # fmt: skip
    """Reads the tile once."""
    raw, _pointers, _mask, row, left, col = _read_block(LOGITS, tokens, width, stride, ROWS, COLS)
    bits = raw.to(tl.int32 if raw.dtype == tl.float32 else tl.int16, bitcast=True)
    rest = (bits != _PICKED) & (col < width.to(tl.int32))
    summarise(
        raw, rest, row, left, CLASS_WEIGHT, PARTS, tokens, width, scale, softcap,
        SCALED, CAPPED, ENTROPY, TOTAL, TOP1, False,
    )  # fmt: skip


@Kernel
@triton.jit(do_not_specialize=["tokens", "width", "top"])
def log_probs_gradient(
    LOGITS: tl.tensor, CLASS_WEIGHT: tl.tensor, PEAK: tl.tensor, BASE: tl.tensor, PULL: tl.tensor,
    SPREAD: tl.tensor, tokens: tl.tensor, width: tl.tensor, stride: tl.tensor, top: tl.tensor,
    scale: tl.float32, softcap: tl.float32, ROWS: tl.constexpr, COLS: tl.constexpr,
    SCALED: tl.constexpr, CAPPED: tl.constexpr, ENTROPY: tl.constexpr, TOTAL: tl.constexpr,
) -> None:  # fmt: skip
    """Reads the tile, and writes its gradient over it."""
    raw, pointers, mask, row, _left, col = _read_block(LOGITS, tokens, width, stride, ROWS, COLS)
    grad = gradient(
        raw, top + row, row < tokens, col, CLASS_WEIGHT, PEAK, BASE, PULL, SPREAD, width, scale, softcap,
        SCALED, CAPPED, ENTROPY, TOTAL, False,
    )  # fmt: skip
    tl.store(pointers, grad, mask)


@Kernel
@triton.jit(do_not_specialize=["tokens", "blocks", "top", "left"])
def log_probs_fold(
    PARTS: tl.tensor, PEAK: tl.tensor, MASS: tl.tensor, MOMENT: tl.tensor, SUM: tl.tensor, BEST: tl.tensor,
    tokens: tl.tensor, blocks: tl.tensor, top: tl.tensor, left: tl.tensor,
    COLS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    ENTROPY: tl.constexpr, TOTAL: tl.constexpr, TOP1: tl.constexpr,
) -> None:  # fmt: skip
    """Adds a tile's blocks of COLS classes to the running summary, DEPTH at a time."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, at = row < tokens, top + row
    peak, mass, moment = tl.load(PEAK + at, live, 0.0), tl.load(MASS + at, live, 0.0), tl.load(MOMENT + at, live, 0.0)
    total, best = tl.load(SUM + at, live, 0.0), tl.load(BEST + at, live, 0)
    for first in range(0, blocks.to(tl.int32), DEPTH):
        block = first + tl.arange(0, DEPTH)[:, None].to(tl.int64)
        parts, mask = PARTS + block * 5 * tokens + row[None, :], (block < blocks) & live[None, :]
        peaks, masses = tl.load(parts, mask, LOW), tl.load(parts + tokens, mask, 0.0)
        higher = tl.maximum(peak, tl.max(peaks, 0))
        drop, drops = peak - higher, peaks - higher[None, :]
        if TOP1:
            ids = left + block * COLS + tl.load(parts + 4 * tokens, mask, 0.0).to(tl.int64)
            best = tl.where(higher > peak, tl.min(tl.where(drops == 0, ids, 2**62), 0), best)
        if TOTAL:
            total += tl.sum(tl.load(parts + 3 * tokens, mask, 0.0), 0)
        if ENTROPY:
            moments = tl.load(parts + 2 * tokens, mask, 0.0) + drops * masses
            moment = (moment + drop * mass) * exp(drop) + tl.sum(moments * exp(drops), 0)
        peak, mass = higher, mass * exp(drop) + tl.sum(masses * exp(drops), 0)
    tl.debug_barrier()  # every warp has read the summary
    tl.store(PEAK + at, peak, live)
    tl.store(MASS + at, mass, live)
    tl.store(MOMENT + at, moment, live)
    tl.store(SUM + at, total, live)
    tl.store(BEST + at, best, live)


def _switches(options: SplitOptions) -> dict[str, Any]:
    transform = {"SCALED": options.scale != 1, "CAPPED": options.softcap > 0}
    return transform | {"ENTROPY": options.entropy, "TOTAL": options.total}


def _blocks(tile: Tile) -> int:
    return ceil_div(tile.x.shape[0], _BLOCK["ROWS"]) * ceil_div(tile.weight.shape[0], _BLOCK["COLS"])


def _summarise(options: SplitOptions, tile: Tile, picked: Tensor, parts: Tensor, switches: dict[str, Any]) -> None:
    project(tile.x, tile.weight, tile.bias, tile.logits)
    (inside, column), scratch, picked = tile.columns(), tile.scratch, picked[tile.rows]
    torch.where(inside, scratch.gather(1, column), picked, out=picked)
    scratch.view(torch.int32 if scratch.dtype is torch.float32 else torch.int16).scatter_(1, column, _PICKED.value)
    scalars = *tile.logits.shape, scratch.stride(0), options.scale, options.softcap
    log_probs_summarise.configure(4, **_BLOCK, **switches)(_blocks(tile), scratch, tile.class_weight, parts, *scalars)


def _fold(options: SplitOptions, tile: Tile, running: Running) -> None:
    fused, (tokens, width) = product_kernels.takes(tile), tile.logits.shape
    columns = (hopper.TILE if fused else _BLOCK)["COLS"]
    parts = running.peak.new_empty(ceil_div(width, columns), 5, tokens)
    step = product_kernels.summarise_tile if fused else _summarise
    step(options, tile, running.picked, parts, _switches(options) | {"TOP1": options.top1})
    fold = log_probs_fold.configure(
        4, COLS=columns, ROWS=32, DEPTH=32, ENTROPY=options.entropy, TOTAL=options.total, TOP1=options.top1
    )
    fold(ceil_div(tokens, 32), parts, *running[1:], tokens, parts.shape[0], tile.rows.start, tile.left)


def _differentiate(options: SplitOptions, tile: Tile, upstream: Upstream) -> Tensor:
    if product_kernels.takes(tile):
        product_kernels.differentiate(options, tile, upstream, _switches(options))
        return tile.logits
    project(tile.x, tile.weight, tile.bias, tile.logits)
    scalars = *tile.logits.shape, tile.scratch.stride(0), tile.rows.start, options.scale, options.softcap
    launch = log_probs_gradient.configure(4, **_BLOCK, **_switches(options))
    launch(_blocks(tile), tile.scratch, tile.class_weight, *upstream[1:], *scalars)
    tile.scratch.scatter_(1, tile.columns()[1], upstream.picked[tile.rows].to(tile.scratch.dtype))
    return tile.logits


split = tiled_split("linear_log_probs", TileSteps(_fold, _differentiate, lambda options, dtype: 0))
linear_log_probs = partial(distribution, split)
