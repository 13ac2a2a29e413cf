"""Liger's chunked GRPO loss."""

from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

import fusewright as fw
from fusewright.compat.liger._settings import LossModule
from fusewright.compat.liger.chunked_loss._sequences import Head, Output, reference_tokens
from fusewright.ops.alignment.grpo import GRPOLossType
from fusewright.ops.common import check_choice

__all__ = ["LigerFusedLinearGRPOLoss"]

_IGNORED = -100
_TINY = 1e-20
"""Stands for a weight of zero, which would take away the advantage's sign, and the token from the clipped share."""


def _check_variant(loss_type: str, level: str, delta: float | None, bias_correction: bool) -> None:
    check_choice("loss_type", loss_type, ("dapo", "bnpo", "dr_grpo", "grpo"))
    check_choice("importance_sampling_level", level, ("token", "sequence"))
    if delta is not None:
        raise NotImplementedError(f"delta is {delta}, but there is no two-sided clipping; leave it None")
    if bias_correction and level == "sequence":
        raise NotImplementedError("use_bias_correction_kl needs importance_sampling_level='token'")


def _tokens_per_rank(total: Tensor | float, device: torch.device) -> Tensor:
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return (torch.as_tensor(total, dtype=torch.float32, device=device).reshape(()) / ranks).clamp(min=1)


def liger_fused_linear_grpo(
    _input: Tensor,
    weight: Tensor,
    selected_token_ids: Tensor,
    attention_mask: Tensor,
    advantages: Tensor,
    bias: Tensor | None = None,
    ref_per_token_logps: Tensor | None = None,
    old_per_token_logps: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    beta: float = 0.04,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    loss_type: GRPOLossType = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: Literal["token", "sequence"] = "token",
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    temperature: float = 1.0,
    compiled: bool = True,
    use_ref_model: bool = True,
    chunk_size: int = 1,
    vllm_is_ratio: Tensor | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = False,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
    num_items_in_batch: Tensor | float | None = None,
) -> Output:
    """`fusewright.grpo_loss`. The `sapo_` and `vespo_` settings belong to loss types that are refused.

    So are `delta`, and `use_bias_correction_kl` at the sequence level. Write those on `fusewright.linear_log_probs`.

    Returns the loss and a tuple: the mean divergence from the reference unless beta is 0, then the clipped share.
    """
    _check_variant(loss_type, importance_sampling_level, delta, use_bias_correction_kl)
    mask = attention_mask != 0
    target = selected_token_ids.masked_fill(~mask, _IGNORED)
    own = Head(_input, weight, bias).tokens(target, _IGNORED, temperature)
    ref = ref_per_token_logps if use_ref_model else own.detach()
    if ref is None and beta:
        ref = reference_tokens(ref_input, ref_weight, ref_bias, target, _IGNORED, temperature)
    if vllm_is_ratio is not None:  # the policy term is proportional to the advantage, and these are not negative
        ratio = vllm_is_ratio[:, None] if vllm_is_ratio.dim() == 1 else vllm_is_ratio
        advantages = advantages[:, None] * ratio.detach().to(own.dtype).clamp(min=_TINY)
    denominator = None
    if loss_type == "dapo" and num_items_in_batch is not None:
        denominator = _tokens_per_rank(num_items_in_batch, own.device)
    loss, metrics = fw.grpo_loss(
        own, advantages, mask, old_log_probs=old_per_token_logps, ref_log_probs=ref, beta=beta, epsilon_low=epsilon_low,
        epsilon_high=epsilon_high, loss_type=loss_type, level=importance_sampling_level,
        kl_bias_correction=use_bias_correction_kl, max_completion_length=max_completion_length,
        denominator=denominator, return_metrics=True,
    )  # fmt: skip
    clipped = metrics["clip_ratio/region_mean"]
    return loss, (metrics["kl"], clipped) if beta else (clipped,)


class LigerFusedLinearGRPOLoss(LossModule):
    """`liger_fused_linear_grpo` as a module, which takes the input first."""

    def __init__(
        self,
        beta: float = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
    ) -> None:
        super().__init__()
        _check_variant(loss_type, importance_sampling_level, delta, use_bias_correction_kl)
        self._store_settings(locals())

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> Output:
        return liger_fused_linear_grpo(
            _input, lin_weight, selected_token_ids, attention_mask, advantages, bias, ref_per_token_logps,
            old_per_token_logps, ref_input, ref_weight, ref_bias, vllm_is_ratio=vllm_is_ratio,
            num_items_in_batch=num_items_in_batch, **self._settings(),
        )  # fmt: skip
