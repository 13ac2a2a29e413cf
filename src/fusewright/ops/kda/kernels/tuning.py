"""How the delta rule's kernels are cut up. Only the choices for 16-bit heads of 128 were measured, on an H100."""

from functools import cache
from typing import NamedTuple

import torch

from fusewright.runtime.device import read_facts


class Cut(NamedTuple):
    slice: int
    """The channels that a program takes at a time."""
    warps: int
    stages: int = 1


class Plan(NamedTuple):
    chunk: int
    precision: str
    ptx: bool
    prepare: Cut
    scan: Cut
    narrow_scan: Cut
    """For few heads."""
    gradients: Cut
    pairs: Cut


@cache
def plan(device: torch.device, itemsize: int, keys: int, values: int, longest: int) -> Plan:
    """For padded head sizes, and chunks of at most `longest` tokens."""
    facts = read_facts(device)
    room, wide = facts.shared_memory or 65536, itemsize == 4
    # Products of 64 rows use Hopper's wgmma. ptxas 12.8 miscompiles a kernel in which two of their operands have the
    # same address and different swizzles. So a kernel's tiles are all 64 wide or more, or all 32, and small heads get
    # shorter chunks. tests/support/cross_compile.py checks that. Other GPUs would spill registers with 64.
    long = (facts.architecture == "sm_90" or facts.vendor == "cpu") and not wide and min(keys, values) >= 64
    chunk = min(longest, 64 if long else 32)
    # tf32x3 keeps two copies of an operand, and the last kernel holds three tiles of values.
    while chunk > 16 and chunk * max(keys, values) * itemsize * (8 if wide else 5) > room:
        chunk //= 2

    def scan(widest: int) -> Cut:
        width = min(values, widest if chunk == 64 else 32)
        stage = itemsize * chunk * (3 * keys + 2 * chunk + width) * (2 if wide else 1)
        return Cut(width, 8 if width == 128 else 4, max(1, min(3, (room - 8192) // stage)))

    return Plan(
        chunk,
        "tf32x3" if wide and facts.vendor == "nvidia" else "ieee",
        facts.vendor == "nvidia",
        prepare=Cut(min(keys, 32 if wide else 64), 4),
        scan=scan(64 if keys > 128 else 128),
        narrow_scan=scan(64),
        gradients=Cut(64 if chunk == 64 else min(keys, 16 if wide else 32), 4),
        pairs=Cut(min(keys, 32), 4 if chunk == 64 else 2),
    )


def recurrence(keys: int, values: int, v_first: bool) -> Cut:
    """A warp keeps 16 values by 128 keys. Along the values, reads want 64 of them in a row."""
    width = 16 if v_first else min(values, 64)
    return Cut(width, max(1, width * keys // 2048))
