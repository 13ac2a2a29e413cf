"""Liger's chunked distillation loss."""

import torch
from torch import Tensor

import fusewright as fw
from fusewright.compat.liger._settings import LossModule

__all__ = ["LigerFusedLinearJSDLoss"]


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    true_labels: Tensor,
    student_bias: Tensor | None,
    teacher_bias: Tensor | None,
    weight_hard_loss: float = 0.5,
    weight_soft_loss: float = 0.5,
    beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    compiled: bool = True,
    chunk_size: int = 1024,
    return_soft_hard_loss: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """A weighted sum of `fusewright.linear_jsd` and `linear_cross_entropy`, which is not tempered.

    Each takes its own pass over the student's head. With `return_soft_hard_loss` the result is `(loss, soft, hard)`.
    """
    student = student_input, student_weight
    soft = fw.linear_jsd(
        *student, teacher_input, teacher_weight, true_labels != ignore_index, beta=beta, temperature=temperature,
        student_bias=student_bias, teacher_bias=teacher_bias,
    )  # fmt: skip
    hard = torch.zeros_like(soft)
    if weight_hard_loss or return_soft_hard_loss:
        hard = fw.linear_cross_entropy(*student, true_labels, linear_bias=student_bias, ignore_index=ignore_index)
    loss = weight_soft_loss * soft + weight_hard_loss * hard
    return (loss, soft.detach(), hard.detach()) if return_soft_hard_loss else loss


class LigerFusedLinearJSDLoss(LossModule):
    """The chunked `liger_fused_linear_jsd` as a module."""

    def __init__(
        self,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
    ) -> None:
        super().__init__()
        self._store_settings(locals())

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        heads = student_input, student_weight, teacher_input, teacher_weight
        return liger_fused_linear_jsd(*heads, true_labels, student_bias, teacher_bias, **self._settings())
