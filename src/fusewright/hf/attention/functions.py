"""Attention functions with the signature of transformers' `AttentionInterface`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.hf.attention.masks import plan_of
from fusewright.hf.recipe import is_plain
from fusewright.ops.attention import choice
from fusewright.ops.attention.api import attention
from fusewright.ops.common import autocast_operands
from fusewright.runtime.device import may_wait
from fusewright.runtime.dispatch import forced_backend, under_transform

_LEAST_QUERIES = 256
"""With fewer, the host's time for a plan is more than the padding costs."""


def _pays(q: Tensor) -> bool:
    return q.shape[2] >= _LEAST_QUERIES and forced_backend() != "torch" and choice.device_refusal(q) is None


def _unsupported(options: dict[str, Any]) -> str | None:
    """An argument that changes the result, and that `attention` lacks."""
    names = (name for name, value in options.items() if value is not None)
    return next((name for name in names if name in ("softcap", "s_aux", "cache") or name.endswith("indices")), None)


def _skipping_padding(q: Any, k: Any, v: Any, mask: Any, dropout: float, scale: float | None) -> Tensor | None:
    """`[batch, queries, heads, head size]`, or None where SDPA with the whole mask is as good."""
    if (
        not (is_plain(q) and is_plain(k) and is_plain(v) and q.is_cuda == k.is_cuda and may_wait(q))
        or under_transform()
    ):
        return None
    if not _pays(autocast_operands(q[:0])[0]) or (plan := plan_of(mask, q, k)) is None:
        return None
    batch, pattern = q.shape[0], plan._pattern
    q, k, v = autocast_operands(q, k, v)
    if pattern.packed is not None:
        if choice.flash_refusal(pattern, q, k, v):  # as one row, its mask would be larger still
            return None
        q, k, v = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (q, k, v))
    y = attention(q, k, v, plan=plan, dropout=dropout, scale=scale).transpose(1, 2)
    return y.reshape(batch, -1, *y.shape[2:]).contiguous()


def instead_of_sdpa(stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Without a mask, the stock function already calls the fastest kernel."""
    mask = args[3] if len(args) == 4 else kwargs.get("attention_mask") if len(args) == 3 else None
    if mask is not None and kwargs.get("position_bias") is None and not _unsupported(kwargs):
        y = _skipping_padding(args[0], args[1], args[2], mask, kwargs.get("dropout", 0.0), kwargs.get("scaling"))
        if y is not None:
            return y, None
    return stock(module, *args, **kwargs)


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
        if (y := _skipping_padding(query, key, value, mask, dropout, scaling)) is not None:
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
