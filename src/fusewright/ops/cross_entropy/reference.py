"""Cross entropy in plain PyTorch: its definition, and the backend of last resort.

Every backend returns three values for each token: the loss without its z term, `logsumexp²`, and whether the target
has the highest logit. All three are zero for an ignored token. Reductions happen outside.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype


class LossOptions(NamedTuple):
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float
    """0 for none."""
    z_loss: bool
    accuracy: bool


def cross_entropy(
    options: LossOptions, logits: Tensor, target: Tensor, class_weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """logits `[N, V]`; target `[N]` class indices, or `[N, V]` probabilities."""
    x = logits.to(compute_dtype(logits.dtype))
    soft = target.is_floating_point()
    counted = torch.ones(x.shape[0], dtype=torch.bool, device=x.device) if soft else target != options.ignore_index
    if options.logit_scale != 1:
        x = x * options.logit_scale
    if options.softcap:
        x = options.softcap * torch.tanh(x / options.softcap)
    log_probs = torch.log_softmax(x, -1)
    weight = None if class_weight is None else class_weight.to(x.dtype)

    if soft:
        loss = -(log_probs * (target if weight is None else target * weight)).sum(-1)
    else:
        target = torch.where(counted, target, 0)
        loss = -log_probs.gather(1, target[:, None])[:, 0]
        if weight is not None:
            loss = loss * weight[target]
    if options.label_smoothing:
        spread = -(log_probs if weight is None else log_probs * weight).mean(-1)
        loss = (1 - options.label_smoothing) * loss + options.label_smoothing * spread

    z = correct = torch.zeros_like(loss)
    if options.z_loss:
        z = torch.where(counted, torch.logsumexp(x, -1).square(), 0)
    if options.accuracy:
        correct = (counted & (x.argmax(-1) == (target.argmax(-1) if soft else target))).to(loss.dtype)
    return torch.where(counted, loss, 0), z, correct
