"""Liger's chunked SimPO loss."""

from torch import Tensor

import fusewright as fw
from fusewright.compat.liger._settings import LossModule
from fusewright.compat.liger.chunked_loss._sequences import Head, Output, Pairs

__all__ = ["LigerFusedLinearSimPOLoss"]


def liger_fused_linear_simpo(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    compute_nll_loss: bool = False,
    compiled: bool = True,
    gamma: float = 0.5,
    chunk_size: int = 1,
) -> Output:
    """`fusewright.simpo_loss`, returned as `liger_fused_linear_dpo` returns its loss."""
    pairs = Pairs(Head(_input, weight, bias), target, ignore_index, True, compute_nll_loss)
    sides = pairs.chosen, pairs.rejected
    loss = fw.simpo_loss(*sides, nll=pairs.nll, beta=beta, gamma=gamma, alpha=alpha, label_smoothing=label_smoothing)
    return pairs.output(loss, *(beta * side for side in sides))


class LigerFusedLinearSimPOLoss(LossModule):
    """`liger_fused_linear_simpo` as a module, which takes the weight first, and by default adds the NLL."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        gamma: float = 0.5,
        chunk_size: int = 1,
    ) -> None:
        super().__init__()
        self._store_settings(locals())

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Output:
        return liger_fused_linear_simpo(_input, lin_weight, target, bias, **self._settings())
