"""The base class for a distillation loss of the caller's own, taken a chunk of tokens at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common import compute_dtype

__all__ = ["LigerFusedLinearDistillationBase"]


class LigerFusedLinearDistillationBase(torch.autograd.Function):
    """A subclass defines `distillation_loss_fn`, and its `forward` calls this one with `cls` first.

    The formula is the caller's, so it runs in PyTorch. `fusewright.linear_kl_div` and `linear_jsd` have kernels.
    """

    @staticmethod
    def distillation_loss_fn(
        student_logits: Tensor, teacher_logits: Tensor, target: Tensor | None = None, ignore_index: int | None = None
    ) -> Tensor:
        """The sum over a chunk's counted tokens, from tempered logits. It also gets `beta` and the further keywords."""
        raise NotImplementedError("a subclass of LigerFusedLinearDistillationBase must define distillation_loss_fn")

    @staticmethod
    def chunk_forward(
        student_input_chunk: Tensor,
        student_weight: Tensor,
        teacher_input_chunk: Tensor,
        teacher_weight: Tensor,
        target_chunk: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
        ignore_index: int = -100,
        compute_ce_loss: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor | float]:
        """The student's logits, the teacher's, and the sum of the student's cross entropy."""
        student = F.linear(student_input_chunk, student_weight, student_bias)
        with torch.no_grad():
            teacher = F.linear(teacher_input_chunk, teacher_weight, teacher_bias)
        if not compute_ce_loss:
            return student, teacher, 0.0
        rows = student.flatten(0, -2).to(compute_dtype(student.dtype))
        hard = F.cross_entropy(rows, target_chunk.flatten(), ignore_index=ignore_index, reduction="sum")
        return student, teacher, hard

    @staticmethod
    def forward(
        cls: Any,
        ctx: Any,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        target: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
        chunk_size: int = 1024,
        ignore_index: int = -100,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        compute_ce_loss: bool = True,
        temperature: float = 1.0,
        compiled: bool = True,
        return_soft_hard_loss: bool = False,
        **loss_kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        """The weighted sum of the two mean losses, or `(loss, soft, hard)`. `compiled` has no effect.

        The gradients are taken here, so that only `chunk_size` tokens have logits at a time. As in Liger, a student
        with fewer classes than its teacher gets logits of 0 for the others.
        """
        if chunk_size < 1:
            raise ValueError(f"chunk_size is {chunk_size}; it must be at least 1")
        count = (target != ignore_index).sum().clamp(min=1)
        with_hard = compute_ce_loss and bool(weight_hard_loss or return_soft_hard_loss)
        extra_classes = len(teacher_weight) - len(student_weight)
        soft_mean, hard_mean = (count.new_zeros((), dtype=compute_dtype(student_input.dtype)) for _ in range(2))
        grad_input, grad_weight, grad_bias = map(_zeros_if_trained, (student_input, student_weight, student_bias))
        for start in range(0, len(student_input), chunk_size):
            rows = slice(start, start + chunk_size)
            x, weight = _leaf(student_input[rows], grad_input), _leaf(student_weight, grad_weight)
            bias = None if student_bias is None else _leaf(student_bias, grad_bias)
            with torch.enable_grad():
                student, teacher, hard = LigerFusedLinearDistillationBase.chunk_forward(
                    x, weight, teacher_input[rows], teacher_weight, target[rows], bias, teacher_bias, ignore_index,
                    with_hard,
                )  # fmt: skip
                student = F.pad(student, (0, extra_classes)) if extra_classes > 0 else student
                soft = cls.distillation_loss_fn(
                    student / temperature, teacher / temperature, target=target[rows], ignore_index=ignore_index,
                    beta=beta, **loss_kwargs,
                )  # fmt: skip
                loss = (weight_soft_loss * soft + weight_hard_loss * hard) / count
            pairs = (x, None if grad_input is None else grad_input[rows]), (weight, grad_weight), (bias, grad_bias)
            if trained := [(leaf, total) for leaf, total in pairs if leaf is not None and total is not None]:
                grads = torch.autograd.grad(loss, [leaf for leaf, _ in trained])
                for (_, total), grad in zip(trained, grads, strict=True):
                    total += grad
            soft_mean += soft / count
            hard_mean += hard / count
        ctx.save_for_backward(grad_input, grad_weight, grad_bias)
        loss = weight_soft_loss * soft_mean + weight_hard_loss * hard_mean
        return (loss, soft_mean, hard_mean) if return_soft_hard_loss else loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *args: Tensor) -> tuple[Tensor | None, ...]:
        """For `forward`'s arguments from `student_input` to `student_bias`. Only the first result has a gradient."""
        grad_input, grad_weight, grad_bias = (None if g is None else g * grad_output for g in ctx.saved_tensors)
        return grad_input, grad_weight, None, None, None, grad_bias


def _zeros_if_trained(part: Tensor | None) -> Tensor | None:
    """The sums over chunks are kept wide, and autograd rounds them once."""
    if part is None or not part.requires_grad or torch.is_inference_mode_enabled():
        return None
    return torch.zeros_like(part, dtype=compute_dtype(part.dtype))


def _leaf(part: Tensor, total: Tensor | None) -> Tensor:
    return part.detach().requires_grad_(total is not None)
