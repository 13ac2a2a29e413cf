"""Group relative policy optimisation (Shao et al.), over tokens' log-probabilities."""

from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusewright.ops.alignment.checks import alike, check_non_negative, checked_flags
from fusewright.ops.common import check_choice, check_companion, check_float
from fusewright.ops.head.sharding import all_reduce
from fusewright.ops.head.targets import check_reduction, reduced

GRPOLossType = Literal["dapo", "bnpo", "dr_grpo", "grpo"]
_DEFAULT_BETA = 0.04


class LossOutput(NamedTuple):
    """A loss, and scalars to log, which have no gradient. They describe this call's batch on this rank."""

    loss: Tensor
    metrics: dict[str, Tensor]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def _count(loss_type: str, mask: Tensor, length: int | None, group: dist.ProcessGroup | None) -> Tensor | float:
    if loss_type in ("grpo", "dr_grpo"):
        return mask.shape[0] * (length or 1)
    if loss_type == "dapo" and dist.is_available() and dist.is_initialized():
        return all_reduce(mask.sum(), group or dist.group.WORLD) / dist.get_world_size(group)  # type: ignore[arg-type]
    return mask.sum()


def grpo_loss(
    log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    old_log_probs: Tensor | None = None,
    ref_log_probs: Tensor | None = None,
    beta: float | None = None,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    loss_type: GRPOLossType = "dapo",
    level: Literal["token", "sequence"] = "token",
    kl_bias_correction: bool = False,
    max_completion_length: int | None = None,
    denominator: Tensor | float | None = None,
    group: dist.ProcessGroup | None = None,
    return_metrics: bool = False,
) -> Any:
    """For each token `-min(ρ·A, clip(ρ, 1 - ε_low, 1 + ε_high)·A) + β·(e^d - d - 1)`, summed and normalised.

    ρ is `exp(log_probs - old_log_probs)`, and d is `ref_log_probs - log_probs`.

    Args:
        log_probs: `[sequences, tokens]`.
        advantages: `[sequences]`, or one for each token.
        mask: the tokens that count, by default all. The others may hold anything.
        old_log_probs: the sampling policy's. By default `log_probs`, so ρ is 1. It and the reference are detached.
        beta: by default 0.04 with `ref_log_probs`, and 0 without.
        loss_type: what the sum is divided by. "dapo": the mean token count over the ranks of `group`, by default all
            of them, so each must make this call. "bnpo": this rank's token count. "dr_grpo": the number of sequences
            times `max_completion_length`. "grpo": the number of sequences, after a mean over each one's tokens.
        level: "sequence" gives each sequence one ρ, from the mean of its tokens' log ρ (Zheng et al.).
        kl_bias_correction: multiply the β term by each token's own ρ.
        denominator: what to divide by instead, such as that count over all accumulation steps.
        return_metrics: return a `LossOutput`, with the divergence and the shares of clipped tokens.
    """
    beta = (0.0 if ref_log_probs is None else _DEFAULT_BETA) if beta is None else beta
    check_non_negative(beta=beta, epsilon_low=epsilon_low, epsilon_high=epsilon_high)
    check_choice("loss_type", loss_type, ("dapo", "bnpo", "dr_grpo", "grpo"))
    check_choice("level", level, ("token", "sequence"))
    check_reduction("mean", denominator)
    if beta and ref_log_probs is None:
        raise ValueError(f"beta is {beta}, but there is no reference to stay near; give one, or set beta to 0")
    length = max_completion_length if loss_type == "dr_grpo" else None
    if loss_type == "dr_grpo" and denominator is None and (length is None or length < 1):
        raise ValueError(f"max_completion_length is {length}; loss_type 'dr_grpo' needs a positive one")
    check_float("log_probs", log_probs)
    check_float("advantages", advantages)
    if log_probs.dim() != 2:
        raise ValueError(f"log_probs has shape {tuple(log_probs.shape)}; it must be [sequences, tokens]")
    shape = (log_probs.shape[0], 1 if advantages.shape[-1] == 1 else log_probs.shape[1])[: advantages.dim()]
    check_companion("advantages", advantages, shape, "log_probs", log_probs)
    mask = checked_flags("mask", torch.ones_like(log_probs) if mask is None else mask, "log_probs", log_probs)
    given = alike(
        log_probs=log_probs,
        old_log_probs=log_probs if old_log_probs is None else old_log_probs,
        ref_log_probs=log_probs if ref_log_probs is None else ref_log_probs,
    )
    new, old, ref, advantage = (
        torch.where(mask, part, 0) for part in (*given, advantages[:, None] if advantages.dim() == 1 else advantages)
    )

    old, ref = old.detach(), ref.detach()
    lengths, log_ratio = mask.sum(1, keepdim=True).clamp(min=1), new - old
    level_log_ratio = log_ratio.sum(1, keepdim=True) / lengths if level == "sequence" else log_ratio
    with torch.no_grad():
        ratio = level_log_ratio.exp()
        low, high = (ratio < 1 - epsilon_low) & (advantage < 0), (ratio > 1 + epsilon_high) & (advantage > 0)
    # A clipped ratio is kept out of the graph, where one that overflows would make its zero gradient NaN.
    free = level_log_ratio.masked_fill(low | high | (advantage == 0), 0).exp()
    losses = -advantage * free.masked_fill(low, 1 - epsilon_low).masked_fill(high, 1 + epsilon_high)
    metrics = {}
    if ref_log_probs is not None:
        kl = (ref - new).expm1() - (ref - new)
        kl = kl * log_ratio.exp() if kl_bias_correction else kl
        losses, metrics = losses + beta * kl if beta else losses, {"kl": kl.detach()}
    count = _count(loss_type, mask, length, group) if denominator is None else denominator
    loss = reduced(losses / lengths if loss_type == "grpo" else losses, "mean", count)
    if not return_metrics:
        return loss
    metrics |= {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
    return LossOutput(loss, {name: masked_mean(values.to(loss.dtype), mask) for name, values in metrics.items()})
