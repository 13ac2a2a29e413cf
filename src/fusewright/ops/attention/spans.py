"""Padded and packed batches as the sequences that a variable-length kernel takes, with no token moved.

Such a kernel wants its sequences back to back. So each gap between them becomes two more: one of queries without keys,
whose results are zero, and one of keys without queries, whose gradients are. Neither costs a product.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Side(NamedTuple):
    """The queries' or the keys' spans, among the batch's flattened tokens."""

    bounds: Tensor
    """int32, `[sequences + 1]`, gaps included."""
    longest: int
    """No sequence or gap is longer."""
    order: Tensor | None = None
    """If padding lies between real tokens: the permutation that the bounds apply after."""


def with_gaps(starts: Tensor, ends: Tensor, total: int, queries: bool) -> Tensor:
    """For spans in order, with a gap before each and after the last."""
    before, after = F.pad(ends, (1, 0)), F.pad(starts, (0, 1), value=total)
    return torch.stack([before, after if queries else before, after], 1).flatten().int()


def around(bounds: Tensor, total: int, queries: bool) -> Tensor:
    """For spans that touch, with a gap before the first and after the last."""
    zero, end = bounds.new_zeros(1), bounds.new_full((1,), total)
    parts = (zero, bounds[:1], bounds, end, end) if queries else (zero, zero, bounds, bounds[-1:], end)
    return torch.cat(parts).int()


def is_one_run(real: Tensor) -> Tensor:
    """Whether each row's real tokens are adjacent."""
    return ((real & ~F.pad(real, (1, 0))[:, :-1]).sum(1) <= 1).all()


def of_rows(real: Tensor, adjacent: bool, queries: bool) -> tuple[Tensor, Tensor | None]:
    """The bounds and the order for a span in each row of `[batch, tokens]`."""
    batch, tokens = real.shape
    starts, order = torch.arange(batch, device=real.device) * tokens, None
    if adjacent:
        starts = starts + real.to(torch.uint8).argmax(1)
    else:
        order = (starts[:, None] + (~real).to(torch.uint8).argsort(dim=1, stable=True)).flatten()
    return with_gaps(starts, starts + real.sum(1), batch * tokens, queries), order
