"""Copies several tensors in one launch. PyTorch's foreach gives one block 65536 elements, which takes it over 10 µs."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.launch import Kernel

SLOTS, _BLOCK_BYTES = 16, 8192


@triton.jit
def _of(slot: tl.tensor, a0: tl.tensor, a1: tl.tensor, a2: tl.tensor, a3: tl.tensor) -> tl.tensor:
    return tl.where(slot < 2, tl.where(slot == 0, a0, a1), tl.where(slot == 2, a2, a3))


@Kernel
@triton.jit(do_not_specialize=[f"a{slot}" for slot in range(SLOTS)])
def copy_blocks(
    PLAN: tl.tensor, a0: tl.tensor, a1: tl.tensor, a2: tl.tensor, a3: tl.tensor, a4: tl.tensor, a5: tl.tensor,
    a6: tl.tensor, a7: tl.tensor, a8: tl.tensor, a9: tl.tensor, a10: tl.tensor, a11: tl.tensor, a12: tl.tensor,
    a13: tl.tensor, a14: tl.tensor, a15: tl.tensor, INWARD: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """A row of PLAN is a block: its slot, its fixed address, its offset from the slot's, and its units of 16 bytes."""
    row = PLAN + tl.program_id(0).to(tl.int64) * 4
    slot = tl.load(row)
    low = slot % 4
    start = _of(
        slot // 4, _of(low, a0, a1, a2, a3), _of(low, a4, a5, a6, a7), _of(low, a8, a9, a10, a11),
        _of(low, a12, a13, a14, a15),
    )  # fmt: skip
    loose = tl.multiple_of((start + tl.load(row + 2)).to(tl.pointer_type(tl.int32)), 16)
    fixed = tl.multiple_of(tl.load(row + 1).to(tl.pointer_type(tl.int32)), 16)
    at = tl.arange(0, WORDS)
    mask = at < tl.load(row + 3).to(tl.int32) * 4
    if INWARD:
        tl.store(fixed + at, tl.load(loose + at, mask), mask)
    else:
        tl.store(loose + at, tl.load(fixed + at, mask), mask)


class Group:
    """Up to SLOTS contiguous tensors that stay in place. Every address and size must be a multiple of 16 bytes."""

    def __init__(self, fixed: Sequence[Tensor], inward: bool) -> None:
        parts = []
        for slot, tensor in enumerate(fixed):
            offsets = np.arange(0, tensor.nbytes, _BLOCK_BYTES, dtype=np.int64)
            units = np.minimum(tensor.nbytes - offsets, _BLOCK_BYTES) // 16
            parts.append(np.stack([np.full_like(offsets, slot), tensor.data_ptr() + offsets, offsets, units], 1))
        self.plan = torch.from_numpy(np.concatenate(parts)).to(fixed[0].device, non_blocking=True)
        self.programs, self.spare = len(self.plan), SLOTS - len(fixed)
        self.launch = copy_blocks.configure(4, INWARD=inward, WORDS=_BLOCK_BYTES // 4)

    def copy(self, addresses: list[int]) -> None:
        self.launch(self.programs, self.plan, *addresses, *addresses[:1] * self.spare)
