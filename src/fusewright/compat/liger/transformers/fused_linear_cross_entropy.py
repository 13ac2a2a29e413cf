"""Liger's module for the cross entropy of a head's logits."""

import torch
from torch import Tensor

from fusewright.compat.liger._settings import LossModule
from fusewright.compat.liger.transformers.functional import CrossEntropyOutput, liger_fused_linear_cross_entropy

__all__ = ["LigerFusedLinearCrossEntropyLoss"]


class LigerFusedLinearCrossEntropyLoss(LossModule):
    """`liger_fused_linear_cross_entropy` as a module. Unlike the function, it takes the weight first."""

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        super().__init__()
        self._store_settings(locals())

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        return liger_fused_linear_cross_entropy(_input, lin_weight, target, bias, **self._settings())
