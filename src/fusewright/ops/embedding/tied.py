"""A lookup in a table that may also be the output head. It serves `patch`, and is not public.

The head's gradient is dense. Adding the tokens' rows to it spares a fill and a sum of the table's size.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.embedding.kernels import row_sums, table_gradient
from fusewright.ops.embedding.reference import EmbeddingOptions
from fusewright.runtime import dense_gradients
from fusewright.runtime.autograd import direct_apply, forbid_second_derivative


def _sparse(options: EmbeddingOptions, grad: Tensor, ids: Tensor) -> Tensor:
    """An entry for each token, since counting the distinct ids would wait for the GPU.

    An id's first entry has its whole sum and the others zeros, so the order of the additions does not matter.
    """
    ids, order = ids.long().sort(stable=True)
    starts = F.pad(torch.searchsorted(ids, ids, right=True), (1, 0))
    values = row_sums(grad, ids, order, starts, -1)
    if options.padding >= 0:
        values.masked_fill_((ids == options.padding)[:, None], 0)
    # In PyTorch 2.11 the public constructor warns that it checks nothing, even when it is told not to.
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default(  # type: ignore[no-any-return]
        1, 1, (options.rows, grad.shape[1]), ids[None], values,
        dtype=values.dtype, layout=torch.sparse_coo, device=values.device,
    )  # fmt: skip


class TiedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int, many: bool) -> Tensor:
        ctx.options, ctx.many = EmbeddingOptions(weight.shape[0], padding), many
        ctx.save_for_backward(ids)
        return torch.embedding(weight, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        forbid_second_derivative("embedding")
        ids, grad = ctx.saved_tensors[0].reshape(-1), grad.reshape(-1, grad.shape[-1])
        if dense_gradients.claim(ctx, 0):
            total = _sparse(ctx.options, grad, ids)
        elif ctx.many:
            total = table_gradient(ctx.options, grad, ids)
        else:
            total = torch.ops.aten.embedding_dense_backward(grad, ids, *ctx.options, False)
        return total, None, None, None


_apply = direct_apply(TiedEmbedding)


def lookup(weight: Tensor, ids: Tensor, padding: int, many: bool) -> Tensor:
    """For one id or more, and a weight that gets a gradient. With `many`, a dense one comes from our kernel."""
    y: Tensor = _apply(weight, ids, padding, many)
    dense_gradients.listen(y.grad_fn, 0)
    return y
