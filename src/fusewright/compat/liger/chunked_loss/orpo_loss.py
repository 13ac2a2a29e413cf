"""Liger's chunked ORPO loss."""

from torch import Tensor
from torch.nn.functional import logsigmoid

import fusewright as fw
from fusewright.compat.liger._settings import LossModule
from fusewright.compat.liger.chunked_loss._sequences import Head, Output, Pairs
from fusewright.ops.alignment.preference import log_odds

__all__ = ["LigerFusedLinearORPOLoss"]


def liger_fused_linear_orpo(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compute_nll_loss: bool = True,
    nll_target: Tensor | None = None,
    compiled: bool = True,
    chunk_size: int = 1,
) -> Output:
    """`fusewright.orpo_loss`. An `nll_target` costs a second pass over the chosen half.

    The tuple is `liger_fused_linear_dpo`'s, then the means of the log odds ratio's `log σ`, and of that ratio itself.
    """
    pairs = Pairs(Head(_input, weight, bias), target, ignore_index, True, compute_nll_loss, nll_target)
    loss = fw.orpo_loss(pairs.chosen, pairs.rejected, nll=pairs.nll, beta=beta)
    chosen, rejected = pairs.chosen.detach(), pairs.rejected.detach()
    gap = log_odds(chosen) - log_odds(rejected)
    return pairs.output(loss, beta * chosen, beta * rejected, logsigmoid(gap).mean(), gap.mean())


class LigerFusedLinearORPOLoss(LossModule):
    """`liger_fused_linear_orpo` as a module, which takes the weight first."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        chunk_size: int = 1,
    ) -> None:
        super().__init__()
        self._store_settings(locals())

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        nll_target: Tensor | None = None,
    ) -> Output:
        return liger_fused_linear_orpo(_input, lin_weight, target, bias, nll_target=nll_target, **self._settings())
