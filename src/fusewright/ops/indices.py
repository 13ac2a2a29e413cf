"""Checks on tensors of indices, and on other values that only the device sees."""

import torch
from torch import Tensor

from fusewright.ops.common import check_device

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)


def check_values(bad: Tensor, values: Tensor, name: str, rule: str, assertion: str) -> None:
    """Raises for the first bad value; on a GPU or in a trace it asserts instead, so that the host does not wait."""
    if values.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(~bad.any(), assertion)
    elif not values.is_meta and bad.any():
        position = int(bad.reshape(-1).nonzero()[0, 0])
        raise ValueError(f"{name} holds {values.reshape(-1)[position].item()} (flat position {position}); {rule}")


def check_integers(name: str, indices: object, input: Tensor, extra_dims: int) -> None:
    """For one index, or with `extra_dims` a list of them, for each row of `input`."""
    if not isinstance(indices, Tensor):
        raise TypeError(f"{name} is a {type(indices).__name__}; pass a torch.Tensor")
    if indices.dtype not in INTEGERS:
        raise TypeError(f"{name} has dtype {indices.dtype}; pass integer indices")
    check_device(name, indices, "the input", input)
    tokens = input.shape[:-1]
    if indices.dim() != len(tokens) + extra_dims or indices.shape[: len(tokens)] != tokens:
        wanted = ", ".join([*map(str, tokens), *["K"] * extra_dims])
        raise ValueError(
            f"{name} has shape {tuple(indices.shape)}; for an input of shape {tuple(input.shape)} it must be [{wanted}]"
        )
