"""Preference losses over sequences' log-probabilities. Each is float32, or float64 for float64 input."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.alignment.checks import alike, check_non_negative, checked_flags
from fusewright.ops.common import check_choice, check_float
from fusewright.ops.head.targets import Reduction, check_reduction, reduced
from fusewright.ops.indices import check_values

DPOLossType = Literal["sigmoid", "hinge", "ipo"]
_CERTAIN = -1e-12
"""The highest mean log-probability whose odds are taken. Those of a certain sequence would be infinite."""


def _sigmoid_loss(margin: Tensor, label_smoothing: float) -> Tensor:
    if not 0 <= label_smoothing <= 0.5:
        raise ValueError(f"label_smoothing is {label_smoothing}; it must be between 0 and 0.5")
    if not label_smoothing:
        return -F.logsigmoid(margin)
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def _total(
    losses: Tensor, reduction: str, denominator: Tensor | float | None, nll: Tensor | None = None, alpha: float = 0.0
) -> Tensor:
    check_reduction(reduction, denominator)
    loss = reduced(losses, reduction, denominator)
    if nll is None:
        return loss
    check_non_negative(alpha=alpha)
    check_float("nll", nll, 0)
    if nll.shape != loss.shape:
        raise ValueError(f"nll has shape {tuple(nll.shape)}; reduce it as the loss is, to {tuple(loss.shape)}")
    return loss + alpha * nll


def dpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    *,
    beta: float = 0.1,
    loss_type: DPOLossType = "sigmoid",
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    """Direct preference optimisation (Rafailov et al.) of `d = (chosen - ref_chosen) - (rejected - ref_rejected)`.

    Args:
        chosen, rejected, ref_chosen, ref_rejected: `[pairs]`, each sequence's log-probabilities summed over its
            tokens, or for "ipo" averaged. The reference gets no gradient.
        loss_type: "sigmoid" is `-log σ(β·d)`, "hinge" `max(0, 1 - β·d)`, and "ipo" `(d - 1 / 2β)²`.
        label_smoothing: for "sigmoid", the chance that a pair is labelled the wrong way round.
        denominator: what "mean" divides by instead, such as the number of pairs over all accumulation steps.
    """
    check_choice("loss_type", loss_type, ("sigmoid", "hinge", "ipo"))
    check_non_negative(beta=beta)
    if label_smoothing and loss_type != "sigmoid":
        raise ValueError(f"label_smoothing is {label_smoothing}, but loss_type {loss_type!r} has none; leave it 0")
    if loss_type == "ipo" and not beta:
        raise ValueError("beta is 0; loss_type 'ipo' divides by it, so it must be positive")
    c, r, ref_c, ref_r = alike(chosen=chosen, rejected=rejected, ref_chosen=ref_chosen, ref_rejected=ref_rejected)
    gap = (c - ref_c.detach()) - (r - ref_r.detach())
    if loss_type == "sigmoid":
        losses = _sigmoid_loss(beta * gap, label_smoothing)
    else:
        losses = (1 - beta * gap).relu() if loss_type == "hinge" else (gap - 1 / (2 * beta)).square()
    return _total(losses, reduction, denominator)


def simpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    *,
    nll: Tensor | None = None,
    beta: float = 0.1,
    gamma: float = 0.5,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    """Simple preference optimisation (Meng et al.): `-log σ(β·(chosen - rejected) - γ) + α·nll`.

    Args:
        chosen, rejected: `[pairs]`, each sequence's log-probabilities averaged over its tokens.
        nll: the chosen tokens' negative log-likelihood, already reduced. Without it there is no such term.
        alpha: 0 gives SimPO as in its paper.

    The other arguments are `dpo_loss`'s.
    """
    check_non_negative(beta=beta, gamma=gamma)
    chosen, rejected = alike(chosen=chosen, rejected=rejected)
    losses = _sigmoid_loss(beta * (chosen - rejected) - gamma, label_smoothing)
    return _total(losses, reduction, denominator, nll, alpha)


def cpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    *,
    nll: Tensor | None = None,
    beta: float = 0.1,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    """Contrastive preference optimisation (Xu et al.): `simpo_loss` with no margin, of summed log-probabilities."""
    return simpo_loss(
        chosen, rejected, nll=nll, beta=beta, gamma=0.0, alpha=alpha, label_smoothing=label_smoothing,
        reduction=reduction, denominator=denominator,
    )  # fmt: skip


def log_odds(log_probs: Tensor) -> Tensor:
    """`log(p / (1 - p))`."""
    return log_probs - (-log_probs.clamp(max=_CERTAIN).expm1()).log()


def orpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    *,
    nll: Tensor | None = None,
    beta: float = 0.1,
    alpha: float = 1.0,
    reduction: Reduction = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    """Odds-ratio preference optimisation (Hong et al.): `-β·log σ(log odds(chosen) - log odds(rejected)) + α·nll`.

    The arguments are `simpo_loss`'s.
    """
    check_non_negative(beta=beta)
    chosen, rejected = alike(chosen=chosen, rejected=rejected)
    for name, log_probs in (("chosen", chosen), ("rejected", rejected)):
        rule = "a log-probability is at most 0"
        check_values(log_probs > 0, log_probs, name, rule, "fusewright: orpo_loss got a log-probability above 0")
    losses = -beta * F.logsigmoid(log_odds(chosen) - log_odds(rejected))
    return _total(losses, reduction, denominator, nll, alpha)


def kto_loss(
    log_probs: Tensor,
    ref_log_probs: Tensor,
    desirable: Tensor,
    *,
    kl: Tensor | float = 0.0,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    reduction: Reduction = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    """Kahneman-Tversky optimisation (Ethayarajh et al.): `weight · (1 - σ(±β·(log_probs - ref_log_probs - kl)))`.

    Args:
        log_probs, ref_log_probs: `[sequences]`, summed over each one's tokens.
        desirable: `[sequences]`, True where the sign is +.
        kl: one number, your estimate of the policy's divergence from the reference. It gets no gradient.
    """
    check_non_negative(beta=beta, desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)
    log_probs, ref_log_probs = alike(log_probs=log_probs, ref_log_probs=ref_log_probs)
    desirable = checked_flags("desirable", desirable, "log_probs", log_probs)
    if kl.numel() != 1 if isinstance(kl, Tensor) else not -math.inf < kl < math.inf:
        raise ValueError(f"kl is {kl}; it must be one finite number")
    margin = beta * (log_probs - ref_log_probs.detach() - (kl.detach().reshape(()) if isinstance(kl, Tensor) else kl))
    losses = torch.where(desirable, desirable_weight * (-margin).sigmoid(), undesirable_weight * margin.sigmoid())
    return _total(losses, reduction, denominator)
