"""`attention`: validation, then dispatch."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention import choice
from fusewright.ops.attention.options import AttentionOptions
from fusewright.ops.attention.plan import AttentionPlan, plan_for
from fusewright.ops.common import (
    autocast_operands,
    check_companion,
    check_device,
    check_float,
    check_numbers,
    without_autocast,
)
from fusewright.runtime.dispatch import Backend, Op

ATTENTION = Op(
    "attention",
    Backend("native", 30, "fusewright.ops.attention.kernels:in_native", choice.native, choice.has_native),
    Backend("triton", 28, "fusewright.ops.attention.kernels:in_triton", choice.triton, choice.has_kernels),
    Backend("npu", 25, "fusewright.ops.attention.dense:npu", choice.npu, choice.needs_only_a_mask),
    Backend("sdpa", 20, "fusewright.ops.attention.dense:sdpa", choice.sdpa, choice.needs_only_a_mask),
    Backend("torch", 0, "fusewright.ops.attention.reference:attention"),
)


def _checked_heads(q: Tensor, k: Tensor, v: Tensor) -> Any:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_float(name, tensor)
        check_device(name, tensor, "q", q)
        if tensor.dim() != 4 or not (tensor.shape[1] and tensor.shape[3]):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be [batch, heads, tokens, head size]")
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3] or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"k has shape {tuple(k.shape)}; for q of shape {tuple(q.shape)} "
            f"it must be [{q.shape[0]}, a divisor of {q.shape[1]}, keys, {q.shape[3]}]"
        )
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v has shape {tuple(v.shape)}; it must start as k's does, with {tuple(k.shape[:3])}")
    q, k, v = autocast_operands(q, k, v)
    if k.dtype is not q.dtype or v.dtype is not q.dtype:
        raise TypeError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; cast them to one dtype, or use autocast")
    return q, k, v


def _check_options(dropout: float, scale: float | None, window: Any, softcap: float | None) -> None:
    check_numbers(scale=scale, softcap=softcap)
    if dropout is None or not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}; it must be at least 0 and below 1")
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale is {scale}; it must be finite")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; it must be positive and finite, or None")
    if window is not None and (isinstance(window, bool) or not isinstance(window, (Integral, torch.SymInt))):
        raise TypeError(f"window is {window!r}; pass one integer, the count of keys with the query's own")
    if window is not None and window < 1:
        raise ValueError(f"window is {window}; it counts the query's own key, so it must be at least 1, or None")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    padding_mask: Tensor | None = None,
    query_padding_mask: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    key_cu_seqlens: Tensor | None = None,
    plan: AttentionPlan | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.T + mask) @ v`, on the fastest kernel that takes it. A query that sees no key gets zeros.

    All options combine, but for padding with packing. Padding must hold finite numbers, as in SDPA, and so must the
    gradient that reaches it. A tensor is copied unless each token's heads lie side by side, as a projection leaves
    them. The torch backend holds about 8 million scores at a time, and all of them under `torch.func`.

    Args:
        q: `[batch, heads, queries, head size]`.
        k, v: `[batch, fewer or as many heads, keys, head size]`. v's head size may differ.
        causal: the queries are a sequence's last tokens, and each sees the keys up to its own. SDPA's own flag aligns
            them with the first.
        padding_mask: `[batch, keys]`, 0 for padding. With `causal`, a query whose own key is padding gets zeros.
        query_padding_mask: `[batch, queries]`, 0 for the queries that get zeros, in place of that rule. Pass it for
            self-attention that is not causal, or padded queries are computed.
        mask: broadcasts to `[batch, heads, queries, keys]`. It is True where a key is seen, or floats to add, in which
            -inf and the dtype's minimum hide a key. Floats may want a gradient, and float32 ones make the call float32.
        cu_seqlens: `[sequences + 1]`, the boundaries of sequences packed into a batch of 1. Tokens outside are padding.
        key_cu_seqlens: the keys' boundaries, if they differ.
        plan: all of the above, from `prepare_attention`.
        dropout: the share of the weights to drop. Pass 0 when evaluating. Each backend draws its own masks.
        scale: by default `head size ** -0.5`.
        window: a query sees only the keys that are fewer than this many places from its own. So 1 is its own alone.
            Padding counts, and without `causal` it looks both ways.
        sinks: `[heads]`, a logit that joins each softmax and has no value. It is neither scaled nor capped.
        softcap: the scaled products become `softcap * tanh(x / softcap)`, before any mask is added.
    """
    q, k, v = _checked_heads(q, k, v)
    _check_options(dropout, scale, window, softcap)
    check_companion("sinks", sinks, (q.shape[1],), "q", q)
    shape = q.shape[0], q.shape[2], k.shape[2]
    masks: dict[str, Any] = {"padding_mask": padding_mask, "query_padding_mask": query_padding_mask, "mask": mask}
    masks |= {"cu_seqlens": cu_seqlens, "key_cu_seqlens": key_cu_seqlens}
    if plan is not None and not isinstance(plan, AttentionPlan):
        raise TypeError(f"plan is a {type(plan).__name__}; pass what prepare_attention returns")
    if plan is not None and (causal or any(value is not None for value in masks.values())):
        raise ValueError("plan is given with causal or a mask; pass those to prepare_attention instead")
    pattern = (plan or plan_for(q, shape, causal, masks))._pattern
    if pattern.shape != shape or pattern.device != q.device:
        raise ValueError(
            f"plan is for (batch, queries, keys) = {pattern.shape} on {pattern.device}, not {shape} on {q.device}"
        )
    if pattern.mask is not None and pattern.mask.shape[1] != 1 and pattern.mask.shape[1] != q.shape[1]:
        raise ValueError(f"mask has {pattern.mask.shape[1]} heads; it must have 1, or q's {q.shape[1]}")
    public = (
        q,
        k,
        v,
        causal,
        padding_mask,
        query_padding_mask,
        mask,
        cu_seqlens,
        key_cu_seqlens,
        plan,
        dropout,
        scale,
        window,
        sinks,
        softcap,
    )
    factor = q.shape[3] ** -0.5 if scale is None else float(scale)
    if window == 1 and sinks is None:  # a lone key's score does not count, so its gradient is zero and not rounding
        factor = 0.0
    if factor <= 0:  # the fused kernels scale their -inf too
        q, factor = (-q, -factor) if factor else (0 * q, 1.0)
    args = (AttentionOptions(factor, float(dropout), float(softcap or 0)), pattern.within(window), q, k, v, sinks)
    if ATTENTION.registered and (result := ATTENTION.offer(public, *args)) is not None:
        return result  # type: ignore[no-any-return]
    with without_autocast(q):
        return ATTENTION(*args)  # type: ignore[no-any-return]
