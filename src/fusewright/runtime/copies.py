"""Copies a caller's tensors into a CUDA graph's memory, or that into new tensors, in as few launches as it can."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.triton_support import triton_refusal


def _is_whole_units(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes > 0 and not (tensor.nbytes | tensor.data_ptr()) & 15


class Copies:
    def __init__(self, fixed: Sequence[Tensor], inward: bool) -> None:
        self.fixed, self.inward = [tensor.data for tensor in fixed], inward  # autograd does not see a write to these
        self.groups: list[tuple[list[int], Any]] = []
        self.others = list(range(len(fixed)))
        if fixed and triton_refusal(fixed[0].new_empty(0, dtype=torch.float32)) is None:
            from fusewright.runtime.copy_kernel import SLOTS, Group

            fitting = [place for place in self.others if _is_whole_units(fixed[place])]
            self.others = [place for place in self.others if place not in fitting]
            runs = [fitting[start : start + SLOTS] for start in range(0, len(fitting), SLOTS)]
            self.groups = [(run, Group([fixed[place] for place in run], inward)) for run in runs]

    def copy(self, loose: Sequence[Tensor]) -> None:
        """From or to tensors of the fixed ones' shapes, dtypes and device."""
        others = self.others
        for places, group in self.groups:
            tensors = [loose[place] for place in places]
            addresses = list(map(Tensor.data_ptr, tensors))
            if reduce(or_, addresses) & 15 or not all(map(Tensor.is_contiguous, tensors)):
                others = others + places
            else:
                group.copy(addresses)
        if others:
            targets, sources = (self.fixed, loose) if self.inward else (loose, self.fixed)
            torch._foreach_copy_([targets[place] for place in others], [sources[place] for place in others])

    def clones(self) -> list[Tensor]:
        tensors = list(map(torch.empty_like, self.fixed))
        self.copy(tensors)
        return tensors
