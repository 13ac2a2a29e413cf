"""Argument checks that the int8 ops share. A checked scale is a vector: one element, or one for each row."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from fusewright.ops.common import check_device

Scale = Tensor | float
Dynamic = Literal["token", "tensor"]
NARROW_FLOATS = (torch.bfloat16, torch.float32, torch.float16)


def check_tensor(name: str, tensor: object, dtypes: Sequence[torch.dtype], remedy: str = "") -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.dtype not in dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {names}{remedy}")
    if tensor.dim() == 0:
        raise ValueError(f"{name} has shape (); give it at least 1 dimension")


def check_scale(name: str, scale: Scale, rows: Sequence[int], other_name: str, other: Tensor) -> Tensor:
    """`rows` is the shape that gives each row its own scale. A trailing 1 may follow it."""
    if not isinstance(scale, Tensor):
        if isinstance(scale, bool) or not isinstance(scale, int | float):
            raise TypeError(f"{name} is {scale!r}; pass a number or a tensor")
        if not 1e-37 <= scale <= 1e37:
            raise ValueError(f"{name} is {scale}; it must be positive and fit float32, from 1e-37 to 1e37")
        return torch.full((1,), scale, dtype=torch.float32, device=other.device)
    if not scale.is_floating_point():
        raise TypeError(f"{name} has dtype {scale.dtype}; cast it to float32")
    if scale.shape != rows and scale.numel() != 1 and scale.shape != (*rows, 1):
        each = f", or {tuple(rows)}" if rows else ""
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}; for {other_name} of shape {tuple(other.shape)} "
            f"it must be one number{each}"
        )
    check_device(name, scale, other_name, other)
    vector = scale if scale.dim() == 1 else scale.reshape(-1)
    return vector if vector.dtype in NARROW_FLOATS else vector.float()


def stride_of(scale: Tensor | None) -> int:
    return 0 if scale is None or scale.shape[0] == 1 else scale.stride(0)
