"""Sorts a batch's choices by expert. Nothing here waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """A row is one token's choice of one expert. Dropped choices come last, in no expert's span."""

    choice: Tensor
    """`[rows]`: each sorted row's position in the flattened indices."""
    expert: Tensor
    """`[rows]`, int32."""
    place: Tensor
    """`[tokens, choices]`: each choice's sorted row."""
    ends: Tensor
    """`[experts]`, int32: the row after each expert's last."""


def route(indices: Tensor, experts: int) -> Routing:
    flat = indices.reshape(-1)
    keys = torch.where(flat < 0, experts, flat.clamp(max=experts))
    expert, choice = keys.to(torch.int16 if experts < 2**15 else torch.int32).sort(stable=True)  # fewer radix passes
    each = torch.arange(experts, dtype=expert.dtype, device=flat.device)
    place = torch.empty_like(choice).scatter_(0, choice, torch.arange(flat.shape[0], device=flat.device))
    return Routing(
        choice, expert.int(), place.view(indices.shape), torch.searchsorted(expert, each, right=True, out_int32=True)
    )
