"""`softcap * tanh(scale * logits / softcap)` in PyTorch. A cap of 0 is none."""

import torch
from torch import Tensor

LOW = -1e20
"""Stands for -inf, so that a masked class's `p * log(p)` is 0 and not NaN."""


def transformed(logits: Tensor, scale: float, softcap: float) -> Tensor:
    if softcap:
        return softcap * torch.tanh(logits * (scale / softcap))
    return logits if scale == 1 else logits * scale


def transform_(logits: Tensor, scale: float, softcap: float, want_slope: bool = False) -> Tensor | None:
    """In place. Returns the cap's derivative, without the scale, if there is a cap and that is wanted."""
    if not softcap:
        if scale != 1:
            logits.mul_(scale)
        return None
    logits.mul_(scale / softcap).tanh_()
    slope = logits.square().neg_().add_(1) if want_slope else None
    logits.mul_(softcap)
    return slope
