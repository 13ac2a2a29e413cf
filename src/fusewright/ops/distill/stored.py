"""A teacher of which only the top k log-probabilities were kept. The other classes count as one, on both sides."""

import math

import torch
from torch import Tensor

from fusewright.ops.common import check_companion
from fusewright.ops.distill.reference import terms
from fusewright.ops.head import targets
from fusewright.ops.head.distribution import Distribution
from fusewright.ops.head.transform import LOW
from fusewright.ops.indices import check_values

_MOST_MASS = 1.05
"""Log-probabilities that were stored in bfloat16 can sum to a little over 1."""
_LEAST_TAIL = 1e-7
"""Float32 cannot tell a smaller leftover from none, for which KL(q‖p) would be infinite."""


def checked_teacher(
    log_probs: Tensor, ids: Tensor, input: Tensor, classes: int, counted: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Both as `[tokens, k]`, with padding as -inf in one and -1 in the other."""
    flat = targets.checked_ids("teacher_ids", ids, input, classes, counted)
    check_companion("teacher_log_probs", log_probs, ids.shape, "teacher_ids", ids)
    log_probs = log_probs.detach().reshape(flat.shape).to(dtype)
    padding = (flat < 0) | (log_probs == -torch.inf) | ~counted[:, None]
    log_probs, flat = log_probs.masked_fill(padding, -torch.inf), flat.masked_fill(padding, -1)
    mass, ordered = log_probs.exp().sum(1), flat.sort(1).values
    check_values(
        mass > _MOST_MASS,
        mass,
        "the sum of exp(teacher_log_probs)",
        "it must be at most 1, so pass log-probabilities, not logits or probabilities",
        "fusewright: teacher_log_probs are not log-probabilities",
    )
    repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).sum(1)
    check_values(
        repeats > 0,
        repeats,
        "each token's count of repeats in teacher_ids",
        "no token may list a class twice, so pad with -1",
        "fusewright: a token has the same class twice in teacher_ids",
    )
    return log_probs, flat


def token_losses(student: Distribution, log_probs: Tensor, ids: Tensor, counted: Tensor, beta: float) -> Tensor:
    log_mass = log_probs.logsumexp(1)
    tail = (-log_mass.clamp(max=0).expm1()).log()
    if beta == 1:
        tail = tail.clamp(min=math.log(_LEAST_TAIL))
    empty = student.rest < LOW / 2  # every class is listed, and the teacher's leftover is only rounding
    log_p = torch.cat([log_probs - log_mass.clamp(min=0)[:, None], tail.masked_fill(empty, -torch.inf)[:, None]], 1)
    log_q = torch.cat([student.log_probs.masked_fill(ids < 0, -torch.inf), student.rest[:, None]], 1)
    return torch.where(counted, terms(log_q, log_p, beta).sum(1), 0)
