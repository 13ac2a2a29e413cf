"""Keeps SDPA clear of two faults in the backward pass of its cuDNN kernel, as of PyTorch 2.11."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _GradientLikeResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.save_for_backward(y)
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        (y,) = ctx.saved_tensors
        if not torch.compiler.is_compiling() and grad.stride() == y.stride():
            return grad
        return torch.empty_like(y).copy_(grad)


def with_one_gradient_layout(y: Tensor) -> Tensor:
    """The kernel is cached for each shape with the first gradient's strides, and misreads any later one with others."""
    return _GradientLikeResult.apply(y) if y.requires_grad else y  # type: ignore[no-any-return]


def with_whole_tiles(k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under a mask, half a last tile of keys makes the gradient NaN for a query whose logits are all below -88."""
    if k.shape[2] % 128 != 64:
        return k, v, mask
    hidden = False if mask.dtype is torch.bool else -torch.inf
    return F.pad(k, (0, 0, 0, 64)), F.pad(v, (0, 0, 0, 64)), F.pad(mask, (0, 64), value=hidden)
