"""The attention residual in plain PyTorch: its definition, and the backend of last resort."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype


class ResidualOptions(NamedTuple):
    eps: float
    grad_enabled: bool
    """Whether a backward pass may follow."""
    returns_inputs: bool = False
    """Also return the sources and the partial sum. A later reader's gradients then come back through this one."""


def passed_on(sources: Tensor, partial: Tensor | None) -> list[Tensor]:
    return [sources] if partial is None else [sources, partial]


def attention_residual(
    options: ResidualOptions, sources: Tensor, partial: Tensor | None, query: Tensor, norm_weight: Tensor | None
) -> tuple[Tensor, ...]:
    def rstd(x: Tensor) -> Tensor:
        return torch.rsqrt(x.square().mean(-1, keepdim=True) + options.eps)

    wide = compute_dtype(sources.dtype)
    values = (sources if partial is None else torch.cat([sources, partial[None]])).to(wide)
    scores = (values * query.to(wide)).sum(-1, keepdim=True) * rstd(values)
    y = (scores.softmax(0) * values).sum(0)
    if norm_weight is not None:
        y = y * rstd(y) * norm_weight.to(wide)
    return y.to(sources.dtype), *(passed_on(sources, partial) if options.returns_inputs else ())
