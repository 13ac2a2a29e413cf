"""How the convolution's kernels divide their work. The choices were measured on an H100."""

from typing import NamedTuple

from fusewright.runtime.launch import ceil_div, next_power_of_2


class Tile(NamedTuple):
    channels: int
    """For each thread, at four taps or fewer."""
    warps: int
    rows: int
    """Tokens loaded before the first of them is used."""
    stages: int
    """Above 1, Triton loads later rows ahead of time, through shared memory."""
    programs: int
    """For each multiprocessor. The tokens are cut into runs that give this many, within the limit below."""
    longest: int
    """The most tokens in a run."""


FORWARD = Tile(channels=4, warps=4, rows=16, stages=1, programs=4, longest=16)
# Few, long runs, since each costs a set of partial sums. No more programs than the registers let run at once.
BACKWARD = Tile(channels=4, warps=4, rows=4, stages=3, programs=3, longest=1024)

STATE_BLOCK, STATE_WARPS = 128, 4
SUM_BLOCK, SUM_ROWS, SUM_WARPS = 64, 64, 4


def block_and_warps(tile: Tile, width: int, taps: int, itemsize: int) -> tuple[int, int]:
    """A thread loads at most 16 bytes of a row, and holds fewer channels as each needs more registers."""
    channels = max(1, min(tile.channels * 4 // max(4, next_power_of_2(taps)), 16 // itemsize))
    block = min(32 * tile.warps * channels, next_power_of_2(width))
    return block, ceil_div(block, 32 * channels)


def run_length(tile: Tile, tokens: int, blocks: int, multiprocessors: int) -> int:
    runs = max(1, tile.programs * multiprocessors // blocks)
    return min(tile.longest, tile.rows * max(1, ceil_div(tokens, runs * tile.rows)))
