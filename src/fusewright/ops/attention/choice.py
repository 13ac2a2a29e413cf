"""Why a backend of `attention` cannot take a call, or would be slower than a later one."""

import torch
from torch import Tensor

from fusewright.ops.attention.dense import AttentionOptions, needs_no_mask
from fusewright.ops.attention.pattern import Pattern
from fusewright.runtime import toolchain
from fusewright.runtime.device import read_facts
from fusewright.runtime.dispatch import forced_backend, trace_constant, under_transform
from fusewright.runtime.triton_support import opaque_refusal

_HALVES = (torch.bfloat16, torch.float16)
_WITHOUT_MASK, _WITH_MASK = 0.45, 0.9
"""On an H100, cuDNN on the whole batch is the faster above this share of work. Causality doubles the second."""


@trace_constant
def _capability(device: torch.device) -> int:
    major, minor = read_facts(device).capability or (0, 0)
    return 10 * major + minor


@trace_constant
def _is_installed(module: str) -> bool:
    return toolchain.is_installed(module)


def _is_empty(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return q.numel() == 0 or k.numel() == 0 or v.numel() == 0


def device_refusal(q: Tensor) -> str | None:
    if _capability(q.device) < 80:
        return "it needs an NVIDIA GPU from sm_80"
    return None if q.dtype in _HALVES else f"it takes bfloat16 and float16, not {q.dtype}"


def flash_refusal(pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if reason := device_refusal(q) or opaque_refusal(q, k, v):
        return reason
    if pattern.mask is not None or not pattern.aligned:
        return "it takes no custom mask, nor causal queries that are padded unlike their keys"
    largest = 256 if _capability(q.device) in (80, 90, 100) else 192  # the others lack the shared memory
    if _is_empty(q, k, v) or q.shape[3] < v.shape[3] or q.shape[3] % 8 or q.shape[3] > largest:
        return f"it takes a head size that is a multiple of 8 up to {largest}, no larger one for v, and no empty tensor"
    sequences = 3 * q.shape[0] if pattern.packed is None else pattern.packed[0].shape[0]
    return "it takes up to 20000 sequences" if sequences > 60000 else None


def _slower_than_sdpa(pattern: Pattern, q: Tensor) -> str | None:
    if pattern.is_ragged and q.shape[2] == 1:
        return "for one query, copying a cache into its layout costs more than the padding does"
    most = _WITHOUT_MASK if needs_no_mask(pattern) else _WITH_MASK * (1 + pattern.causal)
    work = pattern.work if pattern.is_ragged else 1.0
    if _capability(q.device) >= 90 and work is not None and work > most:
        return f"{work:.0%} of the batch is work, for which SDPA's cuDNN kernel is faster"
    return None


def flash_attn(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not _is_installed("flash_attn"):
        return "flash-attn 2 is not installed"
    return flash_refusal(pattern, q, k, v) or (
        None if forced_backend() == "flash_attn" else _slower_than_sdpa(pattern, q)
    )


def varlen(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if (reason := flash_refusal(pattern, q, k, v)) or forced_backend() == "varlen":
        return reason
    if not pattern.is_ragged and needs_no_mask(pattern):
        return "there is no padding to skip"
    return _slower_than_sdpa(pattern, q)


def npu(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if q.device.type != "npu" or q.dtype not in _HALVES:
        return "it takes bfloat16 and float16 on an NPU"
    if _is_empty(q, k, v) or (pattern.mask is not None and pattern.mask.is_floating_point()):
        return "it takes no empty tensor, and no mask of floats"
    return None


def sdpa(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if under_transform():
        return "its fused kernels lack derivatives that torch.func and forward mode need"
    return "it takes no empty tensor" if _is_empty(q, k, v) else None
