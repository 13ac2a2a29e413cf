"""The torch backend of `embedding`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common import compute_dtype
from fusewright.runtime.dispatch import under_transform


class EmbeddingOptions(NamedTuple):
    rows: int
    padding: int
    """-1 for none."""


class _WideSums(torch.autograd.Function):
    """On a CPU, PyTorch sums a 16-bit gradient in 16 bits."""

    @staticmethod
    def forward(ctx: Any, options: EmbeddingOptions, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        total = torch.ops.aten.embedding_dense_backward(grad.float(), *ctx.saved_tensors, *ctx.options, False)
        return None, None, total.to(grad.dtype)


def embedding(options: EmbeddingOptions, ids: Tensor, weight: Tensor) -> tuple[Tensor]:
    if weight.dtype is compute_dtype(weight.dtype) or under_transform():
        return (F.embedding(ids, weight, None if options.padding < 0 else options.padding),)
    return (_WideSums.apply(options, ids, weight),)
