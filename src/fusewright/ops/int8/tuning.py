"""Chooses the launch, and the faster GPU backend, for a product's shape."""

from functools import lru_cache

import torch
from torch import Tensor

from fusewright.ops.int8 import tuning_table
from fusewright.ops.int8.tiles import Native, Plan, Tile
from fusewright.runtime.device import read_facts

# Not measured. The tiles fit 64 KiB of shared memory.
ELSEWHERE: list[tuple[float, float, Plan]] = [
    (16, 1e18, Plan("native", Native(0, 1, 8), Tile(16, 32, 256, 4, 4))),
    (64, 1e18, Plan("triton", Native(), Tile(64, 64, 128, 4, 3))),
    (1e18, 1e18, Plan("triton", Native(), Tile(128, 128, 64, 4, 3))),
]
UNALIGNED = Tile(32, 64, 64, 4, 2)
"""For rows that are loaded a byte at a time, where a larger tile would spill its addresses."""


@lru_cache(maxsize=4096)
def plan(tokens: int, outputs: int, device: torch.device) -> Plan:
    table = tuning_table.HOPPER if read_facts(device).capability == (9, 0) else ELSEWHERE
    return next(row[2] for row in table if tokens <= row[0] and outputs <= row[1])


def is_aligned(rows: Tensor) -> bool:
    """Whether these int8 rows can be fetched 16 bytes at a time, without a copy being made first."""
    depth = rows.shape[-1]
    stride = depth if rows.is_contiguous() else rows.stride(0) if rows.dim() == 2 and rows.stride(1) == 1 else -1
    return 0 < depth <= stride and (depth | stride | rows.data_ptr()) % 16 == 0


def suits_hopper(x: Tensor, weight: Tensor) -> bool:
    """Whether the kernels on the copy engine take these operands. Float x is quantised into aligned rows."""
    outputs, depth = weight.shape
    fits = is_aligned(weight) and outputs % 8 == 0 and max(outputs, x.numel() // depth) < 2**31 - 256
    return fits and (x.dtype is not torch.int8 or is_aligned(x))
