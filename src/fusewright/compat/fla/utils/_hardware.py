"""FLA's questions about the device, answered from `fusewright.device_facts` when they are first asked."""

import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import cache
from typing import Any

import torch

from fusewright.compat._device import triton_device_type
from fusewright.compat.fla.utils import _environment
from fusewright.runtime.device import DeviceFacts, device_facts, visible_devices

map_triton_backend_to_torch_device = triton_device_type


def platform() -> str:
    kind = map_triton_backend_to_torch_device()
    return "hip" if kind == "cuda" and torch.version.hip else kind


@cache
def get_available_device() -> str:
    """Triton's name for its backend, "cuda", "hip", "xpu" or "npu", or else "cpu" with a warning."""
    if platform() == "cpu":
        warnings.warn("there is no device for Triton kernels, so they run only in its interpreter", stacklevel=2)
    return platform()


def facts(index: int = 0) -> DeviceFacts:
    kind = map_triton_backend_to_torch_device()
    return device_facts(torch.device("cpu") if kind == "cpu" else torch.device(kind, index))


def capability() -> tuple[int, int]:
    """The first device's, or (0, 0) off NVIDIA."""
    return facts().capability or (0, 0)


def uses_tma() -> bool:
    descriptors = ("make_tensor_descriptor", "_experimental_make_tensor_descriptor")
    return _environment.FLA_USE_TMA and facts().tma and any(map(_environment.triton_language_has, descriptors))


def _scratch(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


@cache
def prepare_triton() -> None:
    """Kernels written for FLA count on what its import does. That reads the device, so here it waits for first use."""
    if platform() != "cuda" or not _environment.triton_at_least("3.3.0"):
        return
    if not facts().tf32:
        os.environ["TRITON_F32_DEFAULT"] = "ieee"
    if uses_tma() or capability()[0] in (10, 12):
        import triton

        triton.set_allocator(_scratch)


@cache
def get_multiprocessor_count(tensor_idx: int = 0, *, use_aicore: bool = False) -> int:
    """1 without a device."""
    if use_aicore and platform() == "npu":
        raise NotImplementedError("use_aicore is True, but only an NPU's vector cores are counted")
    return 1 if platform() == "cpu" else facts(tensor_idx or 0).multiprocessors


@cache
def get_device_capability(device_index: int = 0) -> tuple[int, int]:
    """A CUDA or ROCm device's."""
    return torch.cuda.get_device_capability(device_index)


def get_device_smem_optin(device_index: int = 0) -> int:
    """The bytes of shared memory that one block may use."""
    return facts(device_index).shared_memory


def get_all_max_shared_mem() -> list[int]:
    """That size for each device, or `[-1]` without one."""
    return [-1] if platform() == "cpu" else [device_facts(device).shared_memory for device in visible_devices()[:-1]]


class Backend(Enum):
    """The bytes of shared memory that a block gets on each architecture."""

    ADA = 101376
    AMPERE = 166912
    HOPPER = 232448
    DEFAULT = 102400

    @classmethod
    def get_shared_memory(cls, arch: str) -> int:
        return cls.__members__.get(arch.upper(), cls.DEFAULT).value


@cache
def check_shared_mem(arch: str = "none", tensor_idx: int = 0) -> bool:
    """Whether that device exists, and has at least the shared memory of `arch`."""
    sizes = get_all_max_shared_mem()
    return tensor_idx in range(len(sizes)) and sizes[tensor_idx] >= Backend.get_shared_memory(arch)


def device_context(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` current, which is where Triton launches."""
    if device.index is None or device.type not in ("cuda", "xpu", "npu"):
        return nullcontext()
    if not torch.compiler.is_compiling():
        prepare_triton()
    return getattr(torch, device.type).device(device.index)


def custom_device_ctx(index: int | None) -> AbstractContextManager[Any]:
    if index is None:
        return nullcontext()
    return device_context(torch.device(map_triton_backend_to_torch_device(), index))


def autocast_custom_fwd(fwd: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """`torch.amp.custom_fwd` for the detected device."""
    return torch.amp.custom_fwd(fwd, **{"device_type": map_triton_backend_to_torch_device(), **kwargs})


def autocast_custom_bwd(bwd: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """`torch.amp.custom_bwd` for the detected device."""
    return torch.amp.custom_bwd(bwd, **{"device_type": map_triton_backend_to_torch_device(), **kwargs})
