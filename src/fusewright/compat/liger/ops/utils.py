"""Liger's helpers for those who write Triton kernels of their own."""

import importlib
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from fusewright.runtime import toolchain

__all__ = ["calculate_settings", "compare_version", "ensure_contiguous", "torch_to_triton_dtype"]  # noqa: F822

_WIDEST_BLOCK = 1 << 16
_WARPS = {1 << 15: 32, 1 << 13: 16, 1 << 11: 8, 0: 4}
"""By the narrowest block that gets them."""


def calculate_settings(n: int) -> tuple[int, int]:
    """The block size and the number of warps for a kernel that holds a row of `n` elements at once."""
    if n > _WIDEST_BLOCK:
        raise RuntimeError(f"n is {n}, but one block holds at most {_WIDEST_BLOCK} elements; loop over the row")
    block = 1 << (n - 1).bit_length() if n > 0 else 0
    warps = next(count for width, count in _WARPS.items() if block >= width)
    return block, min(warps, 16) if torch.version.hip else warps  # AMD's warps have 64 threads


def compare_version(package: str, operator: Callable[[Any, Any], bool], target: str) -> bool:
    """Such as `compare_version("triton", operator.ge, "3.0.0")`. False if the package cannot be imported."""
    try:
        module = importlib.import_module(package)
    except ImportError:
        return False
    return operator(TorchVersion(module.__version__), target)


def ensure_contiguous(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `fn` its tensor arguments contiguous."""

    def dense(value: object) -> object:
        return value.contiguous() if isinstance(value, Tensor) else value

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*map(dense, args), **{name: dense(value) for name, value in kwargs.items()})

    return call


def __getattr__(name: str) -> dict[torch.dtype, Any]:
    """`torch_to_triton_dtype` is made when it is first read, since that imports Triton. Without Triton it is empty."""
    if name != "torch_to_triton_dtype":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    kinds = ("float32", "float16", "bfloat16") if toolchain.is_installed("triton") else ()
    found = {getattr(torch, kind): getattr(importlib.import_module("triton.language"), kind) for kind in kinds}
    return globals().setdefault(name, found)
