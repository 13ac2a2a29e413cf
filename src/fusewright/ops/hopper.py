"""What the persistent matrix-product kernels share. They are used on Hopper only, where they were measured."""

import contextvars
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Launch, ceil_div

TILE = {"ROWS": 128, "COLS": 256}


@triton.jit
def tile_position(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tensor:
    """A tile's row and column. Sixteen rows of tiles walk across together, so that their inputs stay in L2."""
    band = tile // (16 * across) * 16
    height = tl.minimum(down - band, 16)
    return band + tile % height, tile % (16 * across) // height


@triton.jit
def split_columns(tile: tl.tensor) -> tl.tensor:
    """The left and right halves. Storing a tile in parts leaves more shared memory to the pipeline."""
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))


def is_hopper_bf16(x: Tensor) -> bool:
    return x.dtype is torch.bfloat16 and read_facts(x.device).capability == (9, 0)


def can_describe(*matrices: Tensor) -> bool:
    """Whether the copy engine can address these: it needs every row to start on 16 bytes."""
    return all(m.is_contiguous() and m.data_ptr() % 16 == 0 and m.shape[1] % 16 == 0 for m in matrices)


def launch_persistent(launch: Launch, rows: int, columns: int, first: Tensor, *args: Any) -> None:
    """One program for each multiprocessor, over the tiles of a `[rows, columns]` result."""
    tiles = ceil_div(rows, TILE["ROWS"]) * ceil_div(columns, TILE["COLS"])
    # The kernel builds its descriptors in memory from Triton's allocator. A context keeps ours from the caller's code.
    context = contextvars.copy_context()
    context.run(triton.set_allocator, lambda size, *_: first.new_empty(size, dtype=torch.int8))
    context.run(launch, min(tiles, read_facts(first.device).multiprocessors), first, *args)
