"""Whether Triton can take a call, decided without importing it unless a GPU tensor asks."""

import warnings
from functools import cache

import torch
from torch import Tensor

from fusewright.runtime import settings, toolchain
from fusewright.runtime.device import read_facts
from fusewright.runtime.dispatch import forced_backend, trace_constant, under_transform

MINIMUM_TRITON = (3, 6)

_DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.int8, torch.uint8)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def opaque_refusal(*tensors: Tensor | None) -> str | None:
    """Why a kernel that PyTorch cannot see into must not run on these tensors, or None."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in _PLAIN_TYPES:
            return f"it takes plain tensors, not {type(tensor).__name__}"
    if under_transform():
        return "it does not support torch.func transforms, forward-mode derivatives or torch.jit.trace"
    return None


def triton_refusal(first: Tensor, *others: Tensor | None) -> str | None:
    """Why Triton kernels cannot run on these tensors of one device, or None."""
    bf16 = False
    for tensor in (first, *others):
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES:
            return opaque_refusal(tensor)
        dtype = tensor.dtype
        if dtype is torch.bfloat16:
            bf16 = True
        elif dtype not in _DTYPES:
            return f"it takes float32, bfloat16 and float16, not {dtype}"
    if under_transform():
        return opaque_refusal()
    return _device_refusal(first.device, bf16, forced_backend() == "triton")


def tensors_refusal(options: object, first: Tensor, *others: Tensor | None) -> str | None:
    """A backend's refusal, for an op whose kernels take all of its options and shapes."""
    return triton_refusal(first, *others)


@trace_constant
def _device_refusal(device: torch.device, bf16: bool, forced: bool) -> str | None:
    return _cached_device_refusal(device, bf16, forced)


@cache
def _cached_device_refusal(device: torch.device, bf16: bool, forced: bool) -> str | None:
    version = toolchain.triton_version()
    if version is None:
        return "Triton is not installed"
    if version[0].isdigit() and tuple(map(int, version.split(".")[:2])) < MINIMUM_TRITON:
        return f"it needs Triton {'.'.join(map(str, MINIMUM_TRITON))} or later, not {version}"
    if settings.current.interpret:
        return None if forced else "TRITON_INTERPRET is set, and the slow interpreter runs only when forced"
    if device.type not in ("cuda", "xpu"):
        return f"it needs CUDA, ROCm or XPU tensors, and these are on {device.type}"
    facts = read_facts(device)
    if facts.capability is not None and facts.capability < (8, 0):
        return f"it needs sm_80 or later, not {facts.architecture}"
    if bf16 and not facts.bf16:
        return f"{facts.name} has no bfloat16"
    return _driver_failure()


@cache
def _driver_failure() -> str | None:
    """Triton builds a small C helper when its driver starts, which fails on a host without a C compiler."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:
        reason = f"Triton's driver failed to start ({type(error).__name__}: {error})"
        warnings.warn(f"fusewright cannot use its triton backend: {reason}", stacklevel=2)
        return reason
    return None
