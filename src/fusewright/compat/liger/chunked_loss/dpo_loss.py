"""Liger's chunked DPO loss."""

import torch
from torch import Tensor

import fusewright as fw
from fusewright.compat.liger._settings import LossModule
from fusewright.compat.liger.chunked_loss._sequences import Head, Output, Pairs, per_sequence, reference_tokens
from fusewright.ops.alignment.preference import DPOLossType
from fusewright.ops.common import check_choice

__all__ = ["LigerFusedLinearDPOLoss"]


def _check_variant(loss_type: str, label_smoothing: float) -> None:
    """For "ipo", use `fusewright.nn.LinearDPOLoss`."""
    check_choice("loss_type", loss_type, ("sigmoid", "hinge"))
    if label_smoothing:
        raise ValueError(
            f"label_smoothing is {label_smoothing}, which Liger does not apply to loss_type {loss_type!r}. Leave it 0 "
            "for Liger's result, or use fusewright.nn.LinearDPOLoss to smooth the labels"
        )


def liger_fused_linear_dpo(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compute_nll_loss: bool = False,
    compiled: bool = True,
    use_ref_model: bool = True,
    average_log_prob: bool = False,
    chunk_size: int = 1,
    loss_type: DPOLossType = "sigmoid",
    label_smoothing: float = 0.0,
    discopop_tau: float = 0.05,
    alpha: float = 1.0,
) -> Output:
    """`fusewright.dpo_loss`. `discopop_tau` belongs to a loss type that is refused.

    Returns the loss and a tuple: the chosen and the rejected log-probabilities, each half's mean logit, the NLL, and
    the chosen and the rejected rewards.
    """
    _check_variant(loss_type, label_smoothing)
    pairs = Pairs(Head(_input, weight, bias), target, ignore_index, average_log_prob, compute_nll_loss)
    ref_chosen = ref_rejected = torch.zeros_like(pairs.chosen)
    if use_ref_model:
        tokens = reference_tokens(ref_input, ref_weight, ref_bias, target, ignore_index)
        ref_chosen, ref_rejected = per_sequence(tokens, target != ignore_index, average_log_prob).tensor_split(2)
    sides = pairs.chosen, pairs.rejected, ref_chosen, ref_rejected
    loss = fw.dpo_loss(*sides, beta=beta, loss_type=loss_type) + alpha * pairs.nll
    return pairs.output(loss, beta * (pairs.chosen - ref_chosen), beta * (pairs.rejected - ref_rejected))


class LigerFusedLinearDPOLoss(LossModule):
    """`liger_fused_linear_dpo` as a module, which takes the weight first."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        compute_nll_loss: bool = False,
        compiled: bool = True,
        use_ref_model: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        discopop_tau: float = 0.05,
    ) -> None:
        super().__init__()
        _check_variant(loss_type, label_smoothing)
        self._store_settings(locals())

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
    ) -> Output:
        reference = ref_input, ref_weight, ref_bias
        return liger_fused_linear_dpo(_input, lin_weight, target, bias, *reference, **self._settings())
