"""What attention gets in place of a mask of tokens by tokens, where a row is long or is split over ranks."""

from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.hf.placeholder import Placeholder
from fusewright.ops.attention.pattern import Pattern
from fusewright.ops.attention.plan import AttentionPlan
from fusewright.ops.split import Split
from fusewright.runtime.errors import PatchError


def plan_of(split: Split, starts: Tensor, real: Tensor | None = None, window: int | None = None) -> AttentionPlan:
    """Causal, for the whole rows. `starts` marks each document that follows another. The `real` tokens are adjacent."""
    is_plain = real is None and (window is None or window >= split.total) and not starts.any()
    pattern = Pattern((split.rows, split.total, split.total), starts.device, is_plain, None)
    if not is_plain:
        token = torch.arange(split.total, device=starts.device)
        first, last = (token * starts).cummax(1).values, (token + 1).expand(starts.shape)
        if window is not None:
            first = first.maximum(last - window)
        if real is not None:
            begin = real.to(torch.uint8).argmax(1, keepdim=True)
            first, last = first.maximum(begin), last.minimum(begin + real.sum(1, keepdim=True))
        pattern.given = first, last.maximum(first)
    return AttentionPlan(pattern)


def are_adjacent(real: Tensor) -> bool:
    return bool(((real & ~F.pad(real[:, :-1], (1, 0))).sum(1) <= 1).all())


def _built(plan: AttentionPlan, dtype: torch.dtype) -> Tensor:
    (rows, _, keys), device = plan._pattern.shape, plan._pattern.device
    first, last = (edge.expand(rows, -1)[:, None, :, None] for edge in plan._pattern.runs())
    seen = ((key := torch.arange(keys, device=device)) >= first) & (key < last)
    return seen if dtype is torch.bool else torch.where(seen, seen.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def cannot_build(why: str = "other code than the model's attention reads it") -> NoReturn:
    raise PatchError(f"no mask can be built for a row that is split over ranks, and {why}")


class LongMask(Placeholder):
    """Code that does not know it gets the whole mask in `dtype`, or an error without one."""

    __slots__ = ("batches", "device", "plan", "real", "shape", "split")

    def __init__(self, split: Split, plan: AttentionPlan, real: Tensor | None, dtype: torch.dtype | None) -> None:
        super().__init__(cannot_build if dtype is None else partial(_built, plan, dtype), None)
        self.split, self.plan, self.real = split, plan, real
        self.shape, self.device = torch.Size((split.rows, 1, split.own, split.own)), plan._pattern.device
        self.batches: dict[Any, Any] = {}
        """What blocks have made of it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # FSDP and DeepSpeed ask what kind of argument it is
            raise AttributeError(name)
        return super().__getattr__(name)
