"""The divergences in plain PyTorch: their definitions, and the backend of last resort.

With the student's q, the teacher's p and m = β·p + (1 - β)·q, the divergence is β·KL(p‖m) + (1 - β)·KL(q‖m). That
vanishes at both ends, where β = 0 stands for KL(p‖q) instead, and β = 1 for KL(q‖p).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype
from fusewright.ops.head.transform import LOW


class DivergenceOptions(NamedTuple):
    beta: float
    log_target: bool
    elementwise: bool
    """Return each class's term, not each row's sum."""


def _kl_terms(probabilities: Tensor, log_probs: Tensor, others: Tensor) -> Tensor:
    """A class of probability 0 adds 0, whatever the other side gives it."""
    absent = probabilities == 0
    return probabilities * (log_probs.masked_fill(absent, 0) - others.masked_fill(absent, 0))


def terms(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        first, second = (log_q, log_p) if beta else (log_p, log_q)
        return _kl_terms(first.exp(), first, second)
    log_q, log_p = log_q.clamp(min=LOW), log_p.clamp(min=LOW)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    return beta * log_p.exp() * (log_p - log_m) + (1 - beta) * log_q.exp() * (log_q - log_m)


def divergence(options: DivergenceOptions, input: Tensor, target: Tensor, counted: Tensor | None) -> tuple[Tensor]:
    """input and target are `[rows, classes]`."""
    wide = compute_dtype(input.dtype, target.dtype)
    input, target = input.to(wide), target.to(wide)
    if counted is not None:
        input, target = (torch.where(counted[:, None], side, LOW) for side in (input, target))
    if options.log_target:
        found = terms(input, target, options.beta)
    else:
        found = _kl_terms(target, target.masked_fill(target == 0, 1).log(), input)
    return (found if options.elementwise else found.sum(1),)
