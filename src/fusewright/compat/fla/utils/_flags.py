"""FLA's constants that depend on the device or on Triton, each as the function that finds it."""

import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusewright.compat.fla.utils import _environment, _hardware


def _on(name: str) -> bool:
    return _hardware.platform() == name


def _prepared(read: Callable[[], Any]) -> Any:
    _hardware.prepare_triton()
    return read()


_VENDORS = {"IS_NVIDIA": "cuda", "IS_AMD": "hip", "IS_INTEL": "xpu", "IS_NPU": "npu"}
_ARCHITECTURES: dict[str, Callable[[], bool]] = {
    "IS_INTEL_ALCHEMIST": lambda: _on("xpu") and "Arc(TM) A" in _hardware.facts().name,
    "IS_NVIDIA_HOPPER": lambda: _hardware.capability()[0] == 9,
    "IS_NVIDIA_SM100": lambda: _hardware.capability()[0] == 10,
    "IS_NVIDIA_SM120": lambda: _hardware.capability() == (12, 0),
    "IS_NVIDIA_BLACKWELL": lambda: _hardware.capability()[0] in (10, 12),
    "IS_TF32_SUPPORTED": lambda: _hardware.capability()[0] >= 8,
    "IS_TMA_SUPPORTED": _hardware.uses_tma,
}
_FLAGS: dict[str, Callable[[], Any]] = {
    **{name: partial(_on, backend) for name, backend in _VENDORS.items()},
    **{name: partial(_prepared, read) for name, read in _ARCHITECTURES.items()},
    "IS_ARM": lambda: platform.machine().lower() in ("aarch64", "arm64"),
    "IS_GATHER_SUPPORTED": partial(_environment.triton_language_has, "gather"),
}
_TRITON_VERSIONS = ("3.4.0", "3.5.0", "3.5.1", "3.6.0", "3.7.1", "3.8.0")

READERS: dict[str, Callable[[], Any]] = {
    **_FLAGS,
    **{name.lower(): read for name, read in _FLAGS.items()},
    **{f"TRITON_ABOVE_{v.replace('.', '_')}": partial(_environment.triton_at_least, v) for v in _TRITON_VERSIONS},
    "SUPPORTS_AUTOTUNE_CACHE": _environment.supports_autotune_cache,
    "autotune_cache_kwargs": lambda: (
        {"cache_results": _environment.FLA_CACHE_RESULTS} if _environment.supports_autotune_cache() else {}
    ),
    "device": _hardware.map_triton_backend_to_torch_device,
    "device_name": _hardware.map_triton_backend_to_torch_device,
    "device_platform": _hardware.get_available_device,
    "device_torch_lib": lambda: getattr(torch, _hardware.map_triton_backend_to_torch_device()),
}
