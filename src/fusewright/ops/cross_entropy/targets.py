"""The one path that labels take into every loss: checks, and the factors of a reduction."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common import check_device

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_target(target: Any, input: Tensor) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(f"target is a {type(target).__name__}; pass a torch.Tensor")
    if target.dtype not in _INTEGERS and not target.is_floating_point():
        raise TypeError(f"target has dtype {target.dtype}; pass integer class indices or floating-point probabilities")
    check_device("target", target, "input", input)


def check_range(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Returns which tokens count. A label outside the classes raises; on a GPU or in a trace it asserts.

    The kernels mask their own reads, so a bad label is never an out-of-bounds access.
    """
    counted = target != ignore_index
    bad = counted & (target.clamp(0, classes - 1) != target)
    if target.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(~bad.any(), "fusewright: a target is neither a class index nor ignore_index")
    elif not target.is_meta and bad.any():
        position = int(bad.nonzero()[0, 0])
        raise ValueError(
            f"target holds {int(target[position])} (flat position {position}); "
            f"it must be a class in [0, {classes}) or ignore_index ({ignore_index})"
        )
    return counted


def reduction_factors(
    target: Tensor,
    counted: Tensor,
    class_weight: Tensor | None,
    reduction: str,
    denominator: Tensor | float | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """What multiplies the summed loss, and the summed z term. A mean over nothing is 0, not 0/0."""
    if reduction != "mean":
        one = torch.ones((), dtype=dtype, device=target.device)
        return one, one
    if isinstance(denominator, Tensor):
        per_token = _inverse(denominator.detach().to(target.device, dtype).reshape(()))
    elif denominator is not None:
        per_token = _inverse(torch.full((), denominator, dtype=dtype, device=target.device))
    else:
        per_token = _inverse(counted.sum().to(dtype))
        if class_weight is not None and not target.is_floating_point():
            weights = class_weight.to(dtype)[target.clamp(0, class_weight.shape[0] - 1)]
            return _inverse(torch.where(counted, weights, 0).sum()), per_token
    return per_token, per_token


def _inverse(total: Tensor) -> Tensor:
    return torch.where(total == 0, 0, total.reciprocal())
