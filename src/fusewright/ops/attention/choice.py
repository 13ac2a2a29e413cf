"""Why a backend of `attention` cannot take a call, or would be slower than a later one."""

from typing import Any

import torch
from torch import Tensor

from fusewright.extensions.backends import extension_refusal
from fusewright.ops.attention import cudnn_faults, extensions
from fusewright.ops.attention.dense import needs_no_mask
from fusewright.ops.attention.options import LARGEST_HEAD, AttentionOptions
from fusewright.ops.attention.pattern import Pattern
from fusewright.runtime.device import is_hopper
from fusewright.runtime.dispatch import forced_backend, trace_constant, under_transform
from fusewright.runtime.triton_support import triton_refusal

_HALVES = (torch.bfloat16, torch.float16)
_LEAST_QUERIES, _NEARLY_WHOLE = 16, 0.85
_WIDEST_MASK = 4
"""In windows. In a longer row, tiles that skip the rest of it beat a fused kernel that does not."""
_LONGEST_NATIVE, _LEAST_NATIVE_KEYS = {64: 8192, 128: 4096}, 2**15
"""For whole rows. On longer ones cuDNN gains, with five products in its backward pass to our seven. And with fewer keys
over all key heads, their pass does not fill the GPU."""
_extension_refusal = extension_refusal(extensions.CUDA, "native")


@trace_constant
def _is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()


def _is_empty(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return q.numel() == 0 or k.numel() == 0 or v.numel() == 0


def device_refusal(q: Tensor) -> str | None:
    """Why the kernels are no gain for such tensors."""
    is_slow = q.dtype not in _HALVES and forced_backend() != "triton"
    return triton_refusal(q) or (f"it is fast in bfloat16 and float16, not in {q.dtype}" if is_slow else None)


def _kernels_lack(options: Any, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> str | None:
    if pattern.mask is not None or _is_empty(q, k, v) or max(q.shape[3], v.shape[3]) > LARGEST_HEAD:
        return f"it takes no custom mask, no empty tensor, and heads of up to {LARGEST_HEAD}"
    return None


def has_kernels(*call: Any) -> bool:
    return _kernels_lack(*call) is None


def _native_lacks(options: AttentionOptions, sizes: tuple[int, int], dtype: torch.dtype, like: Tensor) -> str | None:
    if dtype not in _HALVES or not (like.is_cuda and is_hopper(like.device)):
        return "it takes bfloat16 and float16 on a Hopper GPU (sm_90)"
    if options.softcap or options.dropout or max(sizes) > 128 or sizes[0] % 8 or sizes[1] % 8:
        return "it takes no soft cap, no dropout, and heads of up to 128 in steps of 8"
    return None


def _native_declines(sizes: tuple[int, int], like: Tensor) -> str | None:
    if forced_backend() == "triton":
        return "the triton backend is forced"
    if max(sizes) <= 32 and forced_backend() != "native":
        return "it pays on heads of more than 32"
    return _extension_refusal(like)


def native_refusal(options: AttentionOptions, sizes: tuple[int, int], dtype: torch.dtype, like: Tensor) -> str | None:
    """For heads of these sizes, on the device of `like`."""
    return _native_lacks(options, sizes, dtype, like) or _native_declines(sizes, like)


def prefers_cudnn(rows: int, heads: int, length: int, size: int, *, to_native: bool) -> bool:
    """On whole rows, whose keys have this shape."""
    if _is_deterministic() or (to_native and forced_backend() == "native"):
        return False
    longest = _LONGEST_NATIVE[64 if size <= 64 else 128]
    return not (to_native and length <= longest and rows * heads * length >= _LEAST_NATIVE_KEYS)


def has_native(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> bool:
    return not _native_lacks(options, (q.shape[3], v.shape[3]), q.dtype, q) and has_kernels(
        options, pattern, q, k, v, sinks
    )


def _slower(
    name: str, options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any
) -> str | None:
    if forced_backend() == name:
        return None
    if q.shape[2] < min(_LEAST_QUERIES, k.shape[2]):
        return "for a few queries, copying a cache into its layout costs more than it saves"
    is_usual = needs_only_a_mask(options, pattern, q, k, v, sinks) and q.shape[3] == v.shape[3]
    is_whole = not pattern.is_ragged or (pattern.share >= _NEARLY_WHOLE and cudnn_faults.is_round(q.shape[2]))
    if is_usual and is_whole and needs_no_mask(pattern):
        if prefers_cudnn(*k.shape, to_native=name == "native" and q.shape[2] == k.shape[2]):
            return "SDPA is faster on whole rows of this shape, and on nearly whole ones"
    return None


def native(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> str | None:
    call, sizes = (options, pattern, q, k, v, sinks), (q.shape[3], v.shape[3])
    reason = _native_lacks(options, sizes, q.dtype, q) or triton_refusal(q, k, v, sinks) or _kernels_lack(*call)
    return reason or _native_declines(sizes, q) or _slower("native", *call)


def triton(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> str | None:
    call = options, pattern, q, k, v, sinks
    return device_refusal(q) or triton_refusal(k, v, sinks) or _kernels_lack(*call) or _slower("triton", *call)


def needs_only_a_mask(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> bool:
    return sinks is None and not options.softcap


def _mask_lacks(*call: Any) -> str | None:
    return None if needs_only_a_mask(*call) else "it has no sinks and no soft cap"


def npu(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> str | None:
    if q.device.type != "npu" or q.dtype not in _HALVES:
        return "it takes bfloat16 and float16 on an NPU"
    if _is_empty(q, k, v) or (pattern.mask is not None and pattern.mask.is_floating_point()):
        return "it takes no empty tensor, and no mask of floats"
    return _mask_lacks(options, pattern, q, k, v, sinks)


def sdpa(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> str | None:
    if under_transform():
        return "its fused kernels lack derivatives that torch.func and forward mode need"
    if _is_empty(q, k, v):
        return "it takes no empty tensor"
    if pattern.window and q.shape[2] > max(_WIDEST_MASK * pattern.window, 1024) and forced_backend() != "sdpa":
        return "it would compute whole rows for a short window"
    return _mask_lacks(options, pattern, q, k, v, sinks)
