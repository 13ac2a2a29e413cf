"""Attention functions with the signature of transformers' `AttentionInterface`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf.attention.masks import plan_of, without_blind_queries
from fusewright.hf.recipe import is_plain
from fusewright.ops.attention import choice, cudnn_faults
from fusewright.ops.attention.api import attention
from fusewright.ops.common import autocast_operands
from fusewright.runtime.decisions import note
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import forced_backend, under_transform

_LEAST_QUERIES = 256
"""With fewer, the host's time for a plan is more than the padding costs."""
_TRAILING_FACTOR = 4
"""Padding that follows real tokens takes a second kernel, so on an H100 it pays only in rows this many times longer."""


def _unsupported(options: dict[str, Any]) -> str | None:
    """An argument that changes the result, and that `attention` lacks."""
    names = (name for name, value in options.items() if value is not None)
    return next((name for name in names if name in ("softcap", "s_aux", "cache") or name.endswith("indices")), None)


def _is_readable(q: Any, k: Any, v: Any) -> bool:
    return is_plain(q) and is_plain(k) and is_plain(v) and q.is_cuda == k.is_cuda and not under_transform()


def _skipping_padding(q: Any, k: Any, v: Any, mask: Any, dropout: float, scale: float | None) -> Tensor | str:
    """`[batch, queries, heads, head size]`, or why SDPA with the whole mask is as good."""
    if not (_is_readable(q, k, v) and may_wait(q)):
        return "the mask cannot be read in traced code"
    if forced_backend() == "torch":
        return "the torch backend is forced"
    if reason := choice.device_refusal(autocast_operands(q[:0])[0]):
        return f"skipping padding takes a kernel for variable lengths, and {reason}"
    if q.shape[2] < _LEAST_QUERIES:
        return f"skipping padding pays from {_LEAST_QUERIES} tokens a row"
    if (plans := plan_of(mask, q, k)) is None:
        return "the mask is more than padding at the rows' ends, or packing: a sliding window, for example"
    if plans.trailing and q.shape[2] < _TRAILING_FACTOR * _LEAST_QUERIES:
        return f"skipping padding on the right pays from {_TRAILING_FACTOR * _LEAST_QUERIES} tokens a row"
    batch, pattern = q.shape[0], plans.main._pattern
    q, k, v = autocast_operands(q, k, v)
    if (pattern.packed is not None or plans.trailing) and (reason := choice.flash_refusal(pattern, q, k, v)):
        return f"the kernel for variable lengths cannot run, since {reason}"  # else a larger mask, or two
    if pattern.packed is not None:
        q, k, v = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (q, k, v))
    y = attention(q, k, v, plan=plans.main, dropout=dropout, scale=scale).transpose(1, 2)
    if plans.trailing:
        y = y + attention(q, k, v, plan=plans.trailing, dropout=dropout, scale=scale).transpose(1, 2)
    return y.reshape(batch, -1, *y.shape[2:]).contiguous()


def _past_cudnn_faults(stock: Callable[..., Any], q: Any, k: Any, v: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
    """The stock function. A query that sees no key gets zeros, as in float32, where cuDNN would show it every key."""
    if not (_is_readable(q, k, v) and cudnn_faults.may_reach_cudnn(q)):
        return stock(q, k, v, mask, **kwargs)
    opened = without_blind_queries(mask, q) if q.shape[2] > 1 and may_wait(q) else None
    if torch.is_grad_enabled():
        kwargs["dropout"] = cudnn_faults.with_own_plans(kwargs.get("dropout", 0.0))
    y, weights = stock(q, k, v, opened[0] if opened else mask, **kwargs)
    y = cudnn_faults.with_dense_gradient(y)
    return y.masked_fill(opened[1], 0) if opened else y, weights


def instead_of_sdpa(stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Without a mask, the stock function already calls the fastest kernel."""
    if len(args) == 3 and "attention_mask" in kwargs:
        args = *args, kwargs.pop("attention_mask")
    if len(args) != 4:
        note("attention, in PyTorch's SDPA", "the model passes it other arguments than usual")
        return stock(module, *args, **kwargs)
    q, k, v, mask = args
    if mask is None:
        note("attention, in PyTorch's SDPA")
    else:
        lacking = _unsupported(kwargs) or ("position_bias" if kwargs.get("position_bias") is not None else None)
        settings = kwargs.get("dropout", 0.0), kwargs.get("scaling")
        y = f"our attention takes no {lacking}" if lacking else _skipping_padding(q, k, v, mask, *settings)
        if isinstance(y, Tensor):
            return y, None
        note("attention, in PyTorch's SDPA with the whole mask", y)
    return _past_cudnn_faults(partial(stock, module), q, k, v, mask, kwargs)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The implementation named "fusewright". It takes the masks that transformers makes for SDPA."""
    if name := _unsupported(kwargs):
        raise NotImplementedError(
            f"fusewright's attention has no {name}; load this model with another attn_implementation"
        )
    mask, queries = attention_mask, query.shape[2]
    if mask is not None and position_bias is None:
        if isinstance(y := _skipping_padding(query, key, value, mask, dropout, scaling), Tensor):
            return y, None
    causal = (
        mask is None and queries > 1 and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    )
    if causal and key.shape[2] > queries:  # a static cache's first call: its later slots are empty
        key, value = key[:, :, :queries], value[:, :, :queries]
    if position_bias is not None:
        bias = position_bias[..., : key.shape[2]]
        mask = (
            bias if mask is None else torch.where(mask, bias, -torch.inf) if mask.dtype is torch.bool else bias + mask
        )
    if mask is not None and mask.is_floating_point():
        mask = autocast_operands(mask)[0]
    y = attention(query, key, value, causal=causal, mask=mask, dropout=dropout, scale=scaling)
    return y.transpose(1, 2).contiguous(), None
