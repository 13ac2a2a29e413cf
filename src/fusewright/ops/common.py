"""Argument checks and dtype rules that the families share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.device import autocast_dtype

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


def compute_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype in which sums are taken: float32, unless an argument is float64."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def autocast_operands(x: Tensor, *parameters: Tensor | None) -> Sequence[Any]:
    """Applies `F.linear`'s autocast rule once, at entry, so that both passes of an op see one dtype."""
    dtype = autocast_dtype(x)
    if dtype is None:
        return x, *parameters
    return [t if t is None or t.dtype is torch.float64 else t.to(dtype) for t in (x, *parameters)]


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if autocast_dtype(x) else nullcontext()


def add_product_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total += a @ b` inside the product. `total` is the narrower if only the backward pass runs under autocast."""
    return total.addmm_(a, b) if total.dtype is a.dtype else total.add_(torch.mm(a, b))


def check_float(name: str, tensor: object, min_dims: int = 1) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; cast it to float32, bfloat16, float16 or float64")
    if tensor.dim() < min_dims:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; give it at least {min_dims} dimension(s)")


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device} but {other_name} is on {other.device}; move them to one device")


def check_companion(name: str, tensor: Tensor | None, shape: Sequence[int], other_name: str, other: Tensor) -> None:
    """Checks an optional floating-point argument whose shape and device follow from `other`."""
    if tensor is None:
        return
    check_float(name, tensor, 0)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; for {other_name} of shape {tuple(other.shape)} "
            f"it must be {tuple(shape)}"
        )
    check_device(name, tensor, other_name, other)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


def check_numbers(**numbers: object) -> None:
    """For options that are read as Python numbers."""
    for name, number in numbers.items():
        if isinstance(number, Tensor) and number.requires_grad:
            raise TypeError(f"{name} is a tensor that would get no gradient; pass a number")
