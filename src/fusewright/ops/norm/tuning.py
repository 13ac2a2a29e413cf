"""Tile shapes for the norm kernels, measured on an H100. They depend on the width, never on the token count."""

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


_ELEMENTS = 4096
"""In a tile, unless one row is wider; and in a column block of a row too wide for the registers."""
WIDEST_WHOLE = 8192
"""Up to this width, one program holds a row in both passes."""


def forward_tile(width: int) -> Tile:
    block = next_power_of_2(width)
    if block > 16384:
        return Tile(_ELEMENTS, 1, 8)
    if block <= 512:
        return Tile(block, 2048 // block, 8)
    return Tile(block, max(1, _ELEMENTS // block), max(4, block // 1024))


def backward_tile(width: int, bytes_per_element: int, shared_memory: int, rounds: bool = False) -> Tile:
    """`bytes_per_element` is summed over the tensors that the loop reads.

    If it `rounds` its result, it waits for a second reduction, and another program fills the gap.
    """
    block = next_power_of_2(width)
    block = _ELEMENTS if block > WIDEST_WHOLE else block
    rows = max(1, _ELEMENTS // block)
    warps, resident = (4, 2) if 256 <= block <= (4096 if rounds else 1024) else (16 if block == 8192 else 8, 1)
    # Few programs with a deep pipeline beat many without: each leaves a row of partial sums to write and read back.
    stages = min(4, 1 + shared_memory * 3 // 4 // (resident * rows * block * bytes_per_element))
    return Tile(block, rows, warps, stages, resident if stages > 2 else 2 * resident)


def sum_tile(width: int) -> Tile:
    return Tile(8, 512, 8) if width <= 1024 else Tile(16, 256, 8)
