"""`int8_attention`: validation, then dispatch."""

import math
from typing import Any

import torch
from torch import Tensor

from fusewright.extensions.backends import extension_refusal
from fusewright.ops.attention import extensions
from fusewright.ops.common import check_device
from fusewright.ops.int8.api import result_dtype
from fusewright.ops.int8.attention.reference import AttentionOptions
from fusewright.ops.int8.scales import NARROW_FLOATS, Scale, check_scale, check_tensor
from fusewright.runtime.device import is_hopper
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.inference import inference_only
from fusewright.runtime.triton_support import opaque_refusal, triton_refusal

_LARGEST_HEAD, _LEAST_PREFILL = 256, 512
_extension_refusal = extension_refusal(extensions.CUDA, "native")


def _triton_refusal(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> str | None:
    if max(k.shape[3], v.shape[3]) > _LARGEST_HEAD:
        return f"it takes head sizes up to {_LARGEST_HEAD}"
    return opaque_refusal(*others) or triton_refusal(q, k, v)


def _has_native(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> bool:
    is_plain = all([other is None for other in others[3:]]) and k.dtype is torch.int8 and options.scale > 0
    fits = k.shape[3] == v.shape[3] in (64, 128) and k.stride(3) == v.stride(3) == 1 and k.numel() > 0
    is_long = q.shape[2] >= _LEAST_PREFILL and q.dtype is options.out_dtype is torch.bfloat16
    return is_long and is_plain and fits and q.is_cuda and is_hopper(q.device)


def _native_refusal(*args: Any) -> str | None:
    if not _has_native(*args):
        return f"it takes {_LEAST_PREFILL} queries or more in bfloat16 on Hopper, with heads of 64 or 128 and no mask"
    return _triton_refusal(*args) or _extension_refusal(args[1])


def _append_refusal(k: Tensor, v: Tensor, *others: Any) -> str | None:
    if k.shape[:3] != v.shape[:3] or not 0 < min(k.shape[3], v.shape[3]) <= max(k.shape[3], v.shape[3]) <= 4096:
        return "it takes as many heads of keys as of values, of sizes from 1 to 4096"
    return triton_refusal(k, v)


ATTENTION = Op(
    "int8_attention",
    Backend("native", 30, "fusewright.ops.int8.attention.prefill:attention", _native_refusal, _has_native),
    Backend("triton", 20, "fusewright.ops.int8.attention.kernels:attention", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.int8.attention.reference:attention"),
)
APPEND = Op(
    "int8_cache_append",
    Backend("triton", 20, "fusewright.ops.int8.attention.append_kernel:append", _append_refusal),
    Backend("torch", 0, "fusewright.ops.int8.attention.reference:append"),
)
"""`(k, v, keys, values, key_scales, value_scales, position)` writes new tokens into a cache's buffers, from the slot
that `position` holds on the device, or from 0. With scales, each head of each token is quantised by its own."""


def _allocate(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    return [q.new_empty((*q.shape[:3], v.shape[3]), dtype=options.out_dtype)]


attend = inference_only(ATTENTION, inputs=10, options=AttentionOptions, allocate=_allocate)
"""Unchecked. It also takes float keys and values, with no scales."""


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_tensor("q", q, (*NARROW_FLOATS, torch.int8))
    for name, tensor in (("k", k), ("v", v)):
        check_tensor(name, tensor, (torch.int8,), f", as int8_quantize({name}) returns it")
        check_device(name, tensor, "q", q)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4 or not (tensor.shape[1] and tensor.shape[3]):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be [batch, heads, tokens, head size]")
    if (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]) or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"k has shape {tuple(k.shape)}; for q of shape {tuple(q.shape)} "
            f"it must be [{q.shape[0]}, a divisor of {q.shape[1]}, keys, {q.shape[3]}]"
        )
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v has shape {tuple(v.shape)}; it must start as k's does, with {tuple(k.shape[:3])}")


def _scale_of_each(name: str, scale: Scale, values: Tensor) -> Tensor:
    rows = values.shape[:3]
    if isinstance(scale, Tensor) and scale.shape == rows and scale.dtype in NARROW_FLOATS:
        check_device(f"{name}_scale", scale, name, values)
        return scale  # a slice of a cache, which flattening would copy
    vector = check_scale(f"{name}_scale", scale, rows, name, values)
    return vector.expand(rows) if vector.shape[0] == 1 else vector.view(rows)


def _checked_mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    check_tensor("mask", mask, (torch.bool, *NARROW_FLOATS))
    check_device("mask", mask, "q", q)
    full, shape = (*q.shape[:3], keys), (*[1] * (4 - mask.dim()), *mask.shape)
    if len(shape) > 4 or any(size != 1 and size != wanted for size, wanted in zip(shape, full, strict=True)):
        raise ValueError(f"mask has shape {tuple(mask.shape)}; it must broadcast to {full}")
    return mask.view(shape)


def _check_bound(name: str, bound: Tensor | None, q: Tensor) -> None:
    if bound is not None:
        check_tensor(name, bound, (torch.int32, torch.int64))
        check_device(name, bound, "q", q)
        if bound.shape != q.shape[:1] and bound.shape != (1,):
            raise ValueError(f"{name} has shape {tuple(bound.shape)}; it must be ({q.shape[0]},), or (1,) for all")


def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_scale: Scale,
    v_scale: Scale,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    scale: float | None = None,
    q_scale: Scale | None = None,
    output_scale: Scale | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`softmax(scale * q @ (k * k_scale).T + mask) @ (v * v_scale)`, reading k and v as int8. It has no gradient.

    A query that sees no key gets zeros.

    The products are in floats. The triton backend takes head sizes up to 256. On Hopper, the native one takes 512
    queries or more in bfloat16, with heads of 64 or 128 and no `mask`, `starts` or `lengths`. It expands k and v to
    float16 for the length of the call, and the torch backend to float32. So on the native one, a token loses accuracy
    if another of its sequence and head has over 2^21 times its scale.

    Args:
        q: `[batch, heads, tokens, head size]`: floats, or int8 with one number as `q_scale`.
        k, v: int8 `[batch, fewer or as many heads, keys, head size]`. v's head size may differ.
        k_scale, v_scale: `[batch, their heads, keys]`, as `int8_quantize` returns them, or one number.
        causal: the queries are a sequence's last tokens, and each sees the keys up to its own.
        mask: broadcasts to `[batch, heads, tokens, keys]`. It is True where a key is seen, or floats to add.
        starts, lengths: integers, `[batch]`. A sequence has the keys from its start to before its length. The other
            slots are not read.
        scale: by default `head size ** -0.5`.
        output_scale: one number. The result is then quantised to int8.
        out_dtype: by default autocast's, or else q's, or float32 for int8 q.
    """
    _check_heads(q, k, v)
    if (q.dtype is torch.int8) != (q_scale is not None):
        raise ValueError(f"q has dtype {q.dtype} and q_scale is {q_scale}; pass a scale for int8 q, and for no other")
    if scale is not None and (
        isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale)
    ):
        raise ValueError(f"scale is {scale!r}; pass a finite number")
    _check_bound("starts", starts, q)
    _check_bound("lengths", lengths, q)
    out_scale = None if output_scale is None else check_scale("output_scale", output_scale, (), "q", q)
    dtype = result_dtype(q, out_scale is not None, out_dtype)
    args = (
        AttentionOptions(q.shape[3] ** -0.5 if scale is None else float(scale), bool(causal), dtype),
        *(q, k, v),
        None if q_scale is None else check_scale("q_scale", q_scale, (), "q", q),
        *(_scale_of_each("k", k_scale, k), _scale_of_each("v", v_scale, v), out_scale),
        *(None if mask is None else _checked_mask(mask, q, k.shape[2]), starts, lengths),
    )
    public = (q, k, v, k_scale, v_scale, causal, mask, starts, lengths, scale, q_scale, output_scale, out_dtype)
    if ATTENTION.registered and (result := ATTENTION.offer(public, *args)) is not None:
        return result
    return attend(*args)[0]
