"""Tile shapes for the norm kernels, measured on an H100. They depend on the width, never on the token count."""

from functools import cache
from typing import NamedTuple

from fusewright.runtime.launch import next_power_of_2


class Tile(NamedTuple):
    block: int
    rows: int
    warps: int
    stages: int = 1
    """Tiles that the backward loop keeps in flight, through shared memory."""
    per_multiprocessor: int = 1
    """Backward programs for each multiprocessor."""


WIDE_BLOCK = 4096


@cache
def forward_tile(width: int) -> Tile:
    block = next_power_of_2(width)
    if block > 16384:
        return Tile(WIDE_BLOCK, 1, 8)
    return Tile(block, max(1, 2048 // block), min(16, max(4, block // 512)))


@cache
def backward_tile(width: int, bytes_per_element: int, shared_memory: int) -> Tile:
    """`bytes_per_element` is summed over the tensors that the loop reads."""
    block = next_power_of_2(width)
    if block > 8192:
        return Tile(WIDE_BLOCK, 1, 8, 1, 2)
    rows = max(1, 2048 // block)
    warps = max(4, block // 512)
    resident = 16 // warps
    stage_bytes = rows * block * bytes_per_element
    stages = max(1, min(3, shared_memory * 3 // 4 // (resident * stage_bytes) + 1))
    return Tile(block, rows, warps, stages, resident)


def sum_tile(width: int) -> Tile:
    return Tile(16, 256, 8)
