"""The arguments that the alignment losses share."""

import math

import torch
from torch import Tensor

from fusewright.ops.common import check_companion, check_device, check_float, compute_dtype
from fusewright.ops.indices import check_values


def alike(**tensors: Tensor) -> list[Tensor]:
    """Floats of one shape, in the dtype in which the loss is taken. Broadcasting would hide a mistake."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        check_float(name, tensor, 0)
        check_companion(name, tensor, first.shape, first_name, first)
    dtype = compute_dtype(*[tensor.dtype for tensor in tensors.values()])
    return [tensor.to(dtype) for tensor in tensors.values()]


def checked_flags(name: str, flags: Tensor, other_name: str, other: Tensor) -> Tensor:
    if not isinstance(flags, Tensor):
        raise TypeError(f"{name} is a {type(flags).__name__}; pass a torch.Tensor of booleans")
    if flags.shape != other.shape:
        raise ValueError(f"{name} has shape {tuple(flags.shape)}; it must have {other_name}'s, {tuple(other.shape)}")
    check_device(name, flags, other_name, other)
    if flags.dtype is not torch.bool:
        check_values(flags.bool() != flags, flags, name, "it must be 0 or 1", "fusewright: a flag is neither 0 nor 1")
    return flags.bool()


def check_non_negative(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 <= number < math.inf:
            raise ValueError(f"{name} is {number}; it must be finite, and zero or positive")
