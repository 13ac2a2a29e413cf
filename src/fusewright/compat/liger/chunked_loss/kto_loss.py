"""Liger's chunked KTO loss."""

import torch
from torch import Tensor

import fusewright as fw
from fusewright.compat.liger._settings import LossModule
from fusewright.compat.liger.chunked_loss._sequences import Head, Output, per_sequence, reference_tokens

__all__ = ["LigerFusedLinearKTOLoss"]


def liger_fused_linear_kto(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    preference_labels: Tensor | None,
    bias: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    kl: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compiled: bool = True,
    use_ref_model: bool = True,
    average_log_prob: bool = False,
    chunk_size: int = 1,
) -> Output:
    """`fusewright.kto_loss`.

    Returns the loss and a tuple of sums, each over the preferred sequences and then over the others: the
    log-probabilities, the logits, and the rewards.
    """
    if preference_labels is None:
        raise ValueError("preference_labels is None; pass one boolean for each sequence, True where it is preferred")
    head, counted = Head(_input, weight, bias), target != ignore_index
    own = per_sequence(head.tokens(target, ignore_index), counted, average_log_prob)
    ref = torch.zeros_like(own)
    if use_ref_model:
        tokens = reference_tokens(ref_input, ref_weight, ref_bias, target, ignore_index)
        ref = per_sequence(tokens, counted, average_log_prob)
    loss = fw.kto_loss(own, ref, preference_labels, kl=0.0 if kl is None else kl, beta=beta)
    preferred, statistics = preference_labels.bool(), (own.detach(), head.logit_sums(), beta * (own.detach() - ref))
    return loss, tuple(torch.where(side, values, 0).sum() for values in statistics for side in (preferred, ~preferred))


class LigerFusedLinearKTOLoss(LossModule):
    """`liger_fused_linear_kto` as a module. It takes the input first, and by default ignores a reference."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compiled: bool = True,
        use_ref_model: bool = False,
        average_log_prob: bool = False,
        chunk_size: int = 1,
    ) -> None:
        super().__init__()
        self._store_settings(locals())

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | None = None,
    ) -> Output:
        given = _input, lin_weight, target, preference_labels, bias, ref_input, ref_weight, ref_bias, kl
        return liger_fused_linear_kto(*given, **self._settings())
