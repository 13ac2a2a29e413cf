"""Liger's module for the Jensen-Shannon divergence of two heads."""

import torch
from torch import Tensor

from fusewright.compat.liger._settings import LossModule
from fusewright.compat.liger.transformers.functional import liger_fused_linear_jsd

__all__ = ["LigerFusedLinearJSD"]


class LigerFusedLinearJSD(LossModule):
    """`liger_fused_linear_jsd` as a module."""

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._store_settings(locals())

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        heads = student_input, student_weight, teacher_input, teacher_weight
        return liger_fused_linear_jsd(*heads, shift_labels, **self._settings())
