"""The Triton backend of `attention`: batches of any layout, as the flat tokens that the kernels take."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention.intervals import Call
from fusewright.ops.attention.options import AttentionOptions
from fusewright.ops.attention.pattern import Pattern
from fusewright.runtime.autograd import differentiable

_WIDEST = 2**20
"""A token's spacing, times a tile's tokens, must fit in 32 bits."""


def _tokens(x: Tensor) -> Tensor:
    """From `[batch, tokens, heads, size]`. A view, if each token's heads lie side by side, as usual."""
    rows = x.flatten(0, 1)
    _, heads, size = rows.shape
    is_usual = rows.stride(2) == 1 and (heads == 1 or rows.stride(1) == size) and rows.stride(0) <= _WIDEST
    return rows if is_usual and len(rows) > 1 else rows.clone(memory_format=torch.contiguous_format)


def _call(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, sinks: Any, bounds: Tensor, seeds: Any) -> Call:
    sinks = None if sinks is None else sinks.contiguous()
    return Call(options, bounds.contiguous(), _tokens(q), _tokens(k), _tokens(v), sinks, seeds)


def _forward(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, *others: Any, dry: bool) -> tuple[Any, Any]:
    shape = (*q.shape[:3], v.shape[3])
    if dry:
        return [q.new_empty(shape)], [q.new_empty((shape[2], shape[0] * shape[1]), dtype=torch.float32)]
    out, lse = _call(options, q, k, v, *others).forward()
    return [out.view(shape).detach()], [lse]


def _backward(options: AttentionOptions, grads: Any, saved: Any, needs: Any, dry: bool) -> list[Tensor | None]:
    *tensors, out, lse = saved
    if dry:
        found = [None if x is None else x.new_empty(x.shape) for x in tensors[:4]]
    else:
        found = _call(options, *tensors).backward(out.contiguous(), lse, grads[0].contiguous())
    return [*(None if x is None else grad.view(x.shape) for x, grad in zip(tensors, found, strict=False)), None, None]  # type: ignore[union-attr]


_attend = differentiable(
    "attention", inputs=6, options=AttentionOptions, forward=_forward, backward=_backward,
    save=lambda tensors, outputs, extras: (*tensors, *outputs, *extras),
)  # fmt: skip


def attention(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Tensor:
    bounds, order = pattern.intervals()
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if order is not None:
        k, v = (x.flatten(0, 1).index_select(0, order).view(x.shape) for x in (k, v))
    seeds = torch.randint(2**31, (2,), dtype=torch.int32, device=q.device) if options.dropout else None
    return _attend(options, q, k, v, sinks, bounds, seeds)[0].transpose(1, 2)
