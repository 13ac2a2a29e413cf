"""A tile's steps inside the product that makes its logits, for one picked class a token.

The forward pass never writes the logits, and the backward pass writes only their gradient. That saves four of the seven
trips that they make through memory, and they are never rounded to 16 bits.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops import hopper
from fusewright.ops.head.tiles import SplitOptions, Tile, Upstream
from fusewright.ops.hopper import split_columns, tile_position
from fusewright.ops.log_probs.tile_math import gradient, summarise
from fusewright.runtime.launch import Kernel, next_power_of_2


@Kernel
@triton.jit(do_not_specialize=["width", "top", "first"])
def log_probs_pick(
    X: tl.tensor, WEIGHT: tl.tensor, IDS: tl.tensor, PICKED: tl.tensor,
    width: tl.tensor, top: tl.tensor, first: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One token's picked logit, if its class is in the tile."""
    row = tl.program_id(0).to(tl.int64)
    own = tl.load(IDS + row) - first
    if (own < 0) | (own >= width):
        return
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, HIDDEN, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * HIDDEN + col, col < HIDDEN, 0.0).to(tl.float32)
        products += x * tl.load(WEIGHT + own * HIDDEN + col, col < HIDDEN, 0.0)
    tl.store(PICKED + top + row, tl.sum(products))


@Kernel
@triton.jit(do_not_specialize=["tokens", "width", "top", "first"])
def log_probs_product(
    X: tl.tensor, WEIGHT: tl.tensor, IDS: tl.tensor, PARTS: tl.tensor,
    OUT: tl.tensor, OWN_GRAD: tl.tensor, PEAK: tl.tensor, BASE: tl.tensor, PULL: tl.tensor, SPREAD: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, stride: tl.tensor, top: tl.tensor, first: tl.tensor,
    scale: tl.float32, softcap: tl.float32, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    SCALED: tl.constexpr, CAPPED: tl.constexpr, ENTROPY: tl.constexpr, TOTAL: tl.constexpr, TOP1: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The summaries of `[tokens, width]` logits into PARTS, or else their gradient into OUT. Persistent."""
    rows, columns = tokens.to(tl.int32), width.to(tl.int32)
    inputs = tl.make_tensor_descriptor(X, [rows, HIDDEN], [HIDDEN, 1], [ROWS, 64])
    weights = tl.make_tensor_descriptor(WEIGHT, [columns, HIDDEN], [HIDDEN, 1], [COLS, 64])
    if OUT is not None:
        results = tl.make_tensor_descriptor(OUT, [rows, columns], [stride, 1], [ROWS, COLS // 2])
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLS)

    for block in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        upper, left = tile_position(block, down, across)
        upper, left = upper * ROWS, left * COLS
        logits = tl.zeros([ROWS, COLS], tl.float32)
        for start in range(0, HIDDEN, 64):
            logits = tl.dot(inputs.load([upper, start]), weights.load([left, start]).T, logits)

        row, col = upper + tl.arange(0, ROWS), tl.arange(0, COLS)[None, :]
        rest = col != ((tl.load(IDS + row, row < rows, -1) - first).to(tl.int32) - left)[:, None]
        if OUT is None:
            rest &= col < columns - left
            summarise(
                logits, rest, row, left, None, PARTS, tokens, columns, scale, softcap,
                SCALED, CAPPED, ENTROPY, TOTAL, TOP1, True,
            )  # fmt: skip
        else:
            grad = gradient(
                logits, top + row, row < rows, left + col, None, PEAK, BASE, PULL, SPREAD, columns,
                scale, softcap, SCALED, CAPPED, ENTROPY, TOTAL, True,
            )  # fmt: skip
            grad = tl.where(rest, grad, tl.load(OWN_GRAD + top + row, row < rows, 0.0)[:, None])
            front, back = split_columns(grad.to(OUT.dtype.element_ty))
            results.store([upper, left], front)
            results.store([upper, left + COLS // 2], back)


def _pays(tile: Tile) -> bool:
    return tile.x.shape[1] >= 512 and hopper.is_hopper_bf16(tile.x)


def takes(tile: Tile) -> bool:
    """A value for each class would send the whole block through shared memory, to match their layouts."""
    plain = tile.ids.shape[1] == 1 and tile.bias is None and tile.class_weight is None
    return plain and hopper.can_describe(tile.x, tile.weight) and _pays(tile)


def _multiply(options: SplitOptions, tile: Tile, switches: dict[str, Any], *pointers: Tensor | None) -> None:
    (tokens, width), x = tile.logits.shape, tile.x
    launch = log_probs_product.configure(8, HIDDEN=x.shape[1], **hopper.TILE, **switches)
    scalars = tokens, width, tile.scratch.stride(0), tile.rows.start, tile.left, options.scale, options.softcap
    hopper.launch_persistent(launch, tokens, width, x, tile.weight, tile.ids, *pointers, *scalars)


def summarise_tile(options: SplitOptions, tile: Tile, picked: Tensor, parts: Tensor, switches: dict[str, Any]) -> None:
    (tokens, hidden), width = tile.x.shape, tile.weight.shape[0]
    pick = log_probs_pick.configure(4, HIDDEN=hidden, BLOCK=min(2048, next_power_of_2(hidden)))
    pick(tokens, tile.x, tile.weight, tile.ids, picked, width, tile.rows.start, tile.left)
    _multiply(options, tile, switches | {"NUM_STAGES": 4}, parts, *[None] * 6)


def differentiate(options: SplitOptions, tile: Tile, upstream: Upstream, switches: dict[str, Any]) -> None:
    _multiply(options, tile, switches | {"TOP1": False, "NUM_STAGES": 3}, None, tile.scratch, *upstream)
