"""The kernel backends of `attention`: batches of any layout, as the flat tokens that the kernels take."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention.intervals import Call
from fusewright.ops.attention.options import AttentionOptions
from fusewright.ops.attention.pattern import Pattern
from fusewright.runtime.autograd import differentiable

_WIDEST = 2**20
"""A token's spacing, times a tile's tokens, must fit in 32 bits."""


def _tokens(x: Tensor, is_native: bool) -> Tensor:
    """From `[batch, tokens, heads, size]`. A view, if each token's heads lie side by side, as usual."""
    rows = x.flatten(0, 1)
    (count, heads, size), spacing = rows.shape, rows.stride(0)
    is_usual = rows.stride(2) == 1 and (heads == 1 or rows.stride(1) == size) and spacing <= _WIDEST and count > 1
    if is_usual and not (is_native and (rows.data_ptr() % 16 or spacing % 8 or spacing < heads * size)):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def _call(is_native: bool, options: AttentionOptions, *tensors: Any) -> Call:
    *heads, sinks, bounds, seeds = tensors
    q, k, v = [_tokens(x, is_native) for x in heads]
    return Call(options, bounds.contiguous(), q, k, v, None if sinks is None else sinks.contiguous(), seeds, is_native)


def _forward(is_native: bool, options: AttentionOptions, *tensors: Any, dry: bool) -> tuple[Any, Any]:
    q, _, v, *_ = tensors
    shape = (*q.shape[:3], v.shape[3])
    if dry:
        return [q.new_empty(shape)], [q.new_empty((shape[2], shape[0] * shape[1]), dtype=torch.float32)]
    out, lse = _call(is_native, options, *tensors).forward()
    return [out.view(shape).detach()], [lse]


def _backward(is_native: bool, options: AttentionOptions, grads: Any, saved: Any, needs: Any, dry: bool) -> list[Any]:
    *tensors, out, lse = saved
    if dry:
        found = [None if x is None else x.new_empty(x.shape) for x in tensors[:4]]
    else:
        out, grad = [_tokens(x.contiguous(), is_native) for x in (out, grads[0])]
        found = _call(is_native, options, *tensors).backward(out, lse, grad)
    return [*(None if x is None else grad.view(x.shape) for x, grad in zip(tensors, found, strict=False)), None, None]  # type: ignore[union-attr]


def _backend(name: str, is_native: bool) -> Callable[..., Tensor]:
    attend = differentiable(
        name, inputs=6, options=AttentionOptions, forward=partial(_forward, is_native),
        backward=partial(_backward, is_native), save=lambda tensors, outputs, extras: (*tensors, *outputs, *extras),
    )  # fmt: skip

    def attention(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Tensor:
        bounds, order = pattern.intervals()
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if order is not None:
            k, v = (x.flatten(0, 1).index_select(0, order).view(x.shape) for x in (k, v))
        seeds = torch.randint(2**31, (2,), dtype=torch.int32, device=q.device) if options.dropout else None
        return attend(options, q, k, v, sinks, bounds, seeds)[0].transpose(1, 2)

    return attention


in_triton, in_native = _backend("attention", False), _backend("native_attention", True)
