"""FLA's environment variables, read once on import, and what is installed."""

import importlib.util
import inspect
import os
import sys
import warnings
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch.torch_version import TorchVersion

from fusewright.runtime import toolchain

FLA_VERSION = "0.6.2"

FLA_CI_ENV = os.environ.get("FLA_CI_ENV") == "1"
FLA_CACHE_RESULTS = os.environ.get("FLA_CACHE_RESULTS", "1") == "1"
FLA_DISABLE_TENSOR_CACHE = os.environ.get("FLA_DISABLE_TENSOR_CACHE") == "1"
FLA_USE_TMA = os.environ.get("FLA_USE_TMA") == "1"
_size = os.environ.get("FLA_TENSOR_CACHE_SIZE", "").strip()
FLA_TENSOR_CACHE_SIZE = int(_size) if _size.isdecimal() else 4


def setting(name: str) -> Any:
    """The value in the public package, where FLA's users assign to it."""
    return getattr(sys.modules[__name__.rpartition(".")[0]], name)


def at_least(version: str, minimum: str) -> bool:
    return TorchVersion(version) >= minimum


def _triton() -> ModuleType | None:
    return importlib.import_module("triton") if toolchain.is_installed("triton") else None


def triton_at_least(minimum: str) -> bool:
    return (triton := _triton()) is not None and at_least(triton.__version__, minimum)


def triton_language_has(name: str) -> bool:
    return (triton := _triton()) is not None and hasattr(triton.language, name)


def supports_autotune_cache() -> bool:
    return (triton := _triton()) is not None and "cache_results" in inspect.signature(triton.autotune).parameters


def check_pytorch_version(version_s: str = "2.4") -> bool:
    return at_least(torch.__version__, version_s)


@cache
def find_spec_cached(name: str) -> ModuleSpec | None:
    return importlib.util.find_spec(name) if toolchain.is_installed(name) else None


def has_usable_nvcc() -> bool:
    return toolchain.find_nvcc() is not None


@cache
def check_environments() -> None:
    """Warns, once, if Triton kernels are unlikely to run. fusewright itself already needs the Python that FLA does."""
    if not triton_at_least("3.3.0"):
        package = "triton-windows" if sys.platform == "win32" else "Triton"
        warnings.warn(f"kernels written for FLA need {package} 3.3 or later", stacklevel=2)
    elif sys.platform == "win32" and toolchain.package_version("triton-windows") is None:
        warnings.warn("on Windows, kernels written for FLA need triton-windows", stacklevel=2)
