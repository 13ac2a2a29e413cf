"""Copies several tensors in one launch. PyTorch's foreach gives one block 65536 elements, which takes it over 10 µs."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.launch import Kernel

SLOTS, _BLOCK_BYTES = 8, 8192


@Kernel
@triton.jit(do_not_specialize=[f"a{slot}" for slot in range(SLOTS)])
def copy_blocks(
    PLAN: tl.tensor, a0: tl.tensor, a1: tl.tensor, a2: tl.tensor, a3: tl.tensor, a4: tl.tensor, a5: tl.tensor,
    a6: tl.tensor, a7: tl.tensor, INWARD: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """A row of PLAN is a block: its slot, its fixed address, its offset from the slot's, and its units of 16 bytes."""
    row = PLAN + tl.program_id(0).to(tl.int64) * 4
    slot = tl.load(row)
    low = tl.where(slot < 2, tl.where(slot == 0, a0, a1), tl.where(slot == 2, a2, a3))
    high = tl.where(slot < 6, tl.where(slot == 4, a4, a5), tl.where(slot == 6, a6, a7))
    loose = tl.multiple_of((tl.where(slot < 4, low, high) + tl.load(row + 2)).to(tl.pointer_type(tl.int32)), 16)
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
            offsets = torch.arange(0, tensor.nbytes, _BLOCK_BYTES, device="cpu")
            units = (tensor.nbytes - offsets).clamp(max=_BLOCK_BYTES) // 16
            parts.append(torch.stack([torch.full_like(offsets, slot), tensor.data_ptr() + offsets, offsets, units], 1))
        self.plan = torch.cat(parts).to(fixed[0].device)
        self.programs, self.spare = len(self.plan), SLOTS - len(fixed)
        self.launch = copy_blocks.configure(4, INWARD=inward, WORDS=_BLOCK_BYTES // 4)

    def copy(self, addresses: list[int]) -> None:
        self.launch(self.programs, self.plan, *addresses, *addresses[:1] * self.spare)
