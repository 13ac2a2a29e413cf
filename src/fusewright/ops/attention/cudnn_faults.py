"""Keeps SDPA clear of two faults in the backward pass of its cuDNN kernel, as of PyTorch 2.11.

The first is that one plan is cached for each shape, for the whole process, with the strides of the first gradient that
it met. It misreads any later gradient with other strides. So our gradients have one layout, and our plans are our own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.runtime.device import autocast_dtype


def may_reach_cudnn(q: Tensor) -> bool:
    return q.is_cuda and (q.element_size() == 2 or autocast_dtype(q) is not None)


def is_round(length: int) -> bool:
    """cuDNN is faster on long, full rows, but plans each new shape for a tenth of a second. So it gets only these."""
    return length >= 1024 and length % 512 == 0


def with_own_plans(dropout: float) -> float:
    """The same rate in other bits. The cache's key holds those bits, so no other caller's plan has this key."""
    return dropout * (1 - 2**-20) if dropout else -0.0


class _DenseGradient(torch.autograd.Function):
    """For the compiler, which cannot branch on a gradient's strides."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad.clone(memory_format=torch.contiguous_format)


def _dense(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.contiguous()


def with_dense_gradient(y: Tensor) -> Tensor:
    """For `[batch, queries, heads, head size]`, the order in which an output projection leaves its gradient."""
    if y.requires_grad and torch.compiler.is_compiling():
        return _DenseGradient.apply(y)  # type: ignore[no-any-return]
    if y.requires_grad:
        y.register_hook(_dense)
    return y


def with_whole_tiles(k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under a mask, half a last tile of keys makes the gradient NaN for a query whose logits are all below -88."""
    if k.shape[2] % 128 != 64:
        return k, v, mask
    hidden = False if mask.dtype is torch.bool else -torch.inf
    return F.pad(k, (0, 0, 0, 64)), F.pad(v, (0, 0, 0, 64)), F.pad(mask, (0, 64), value=hidden)
