"""Liger's cross entropy module."""

import torch
from torch import Tensor

from fusewright.compat.liger._settings import LossModule
from fusewright.compat.liger.transformers.functional import CrossEntropyOutput, liger_cross_entropy

__all__ = ["LigerCrossEntropyLoss"]


class LigerCrossEntropyLoss(LossModule):
    """`liger_cross_entropy` as a module."""

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> None:
        super().__init__()
        self._store_settings(locals())

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        return liger_cross_entropy(_input, target, **self._settings())
