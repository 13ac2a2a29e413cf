"""The backend that skips padding: PyTorch's variable-length attention, and the wrapper that flash-attn shares.

Both align a causal mask with each sequence's last key.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.attention.dense import AttentionOptions
from fusewright.ops.attention.pattern import Pattern
from fusewright.ops.attention.spans import Side

Kernel = Callable[..., Tensor]
"""(q, k, v, query bounds, key bounds, most queries, most keys, dropout, causal, scale), on `[tokens, heads, size]`."""


def _tokens(x: Tensor, side: Side) -> Tensor:
    """A view, if each token's heads lie side by side, as a projection leaves them."""
    rows = x.transpose(1, 2).reshape(x.shape[0] * x.shape[2], x.shape[1], x.shape[3])
    if side.order is not None:
        return rows.index_select(0, side.order)
    aligned = rows.stride(2) == 1 and rows.stride(0) % 8 == 0 and rows.stride(1) % 8 == 0
    return (
        rows
        if aligned and (torch.compiler.is_compiling() or rows.storage_offset() % 8 == 0)
        else rows.clone(memory_format=torch.contiguous_format)
    )


def run(kernel: Kernel, options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if (size := v.shape[3]) < q.shape[3]:  # as in latent attention. The kernels take one head size.
        wide = F.pad(v.transpose(1, 2), (0, q.shape[3] - size)).transpose(1, 2)
        return run(kernel, options, pattern, q, k, wide)[..., :size]
    queries, keys = pattern.sides()
    # With a longest of 1 the kernel takes every sequence to have exactly one query.
    lengths = queries.bounds, keys.bounds, max(queries.longest, 2), keys.longest
    tensors = _tokens(q, queries), _tokens(k, keys), _tokens(v, keys)
    y = kernel(*tensors, *lengths, options.dropout, pattern.causal, options.scale)
    if queries.order is not None:
        y = torch.empty_like(y).index_copy(0, queries.order, y)
    return y.unflatten(0, (q.shape[0], q.shape[2])).transpose(1, 2)


def _pytorch_kernel(*args: Any) -> Tensor:
    """What `torch.nn.attention.varlen` calls. That takes no dropout, and in PyTorch 2.11 no grouped heads."""
    return torch.ops.aten._flash_attention_forward(*args[:-1], False, scale=args[-1])[0]  # type: ignore[no-any-return]


def pytorch(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return run(_pytorch_kernel, options, pattern, q, k, v)
