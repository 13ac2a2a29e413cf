"""The one path that labels take into every loss: checks, and the factors of a reduction."""

import math
from typing import Literal

import torch
from torch import Tensor

from fusewright.ops.common import check_choice, check_device
from fusewright.ops.indices import INTEGERS, check_integers, check_values

Reduction = Literal["mean", "sum", "none"]
_BAD_LABEL = "fusewright: a target is neither a class index nor ignore_index"
_BAD_ID = "fusewright: an id is neither a class index nor -1"


def check_target(target: Tensor, input: Tensor) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(f"target is a {type(target).__name__}; pass a torch.Tensor")
    if target.dtype not in INTEGERS and not target.is_floating_point():
        raise TypeError(f"target has dtype {target.dtype}; pass integer class indices or floating-point probabilities")
    check_device("target", target, "input", input)


def check_range(target: Tensor, counted: Tensor, classes: int, ignore_index: int, name: str = "target") -> None:
    """The kernels mask their own reads, so a bad label is never read out of bounds."""
    rule = "" if torch.compiler.is_compiling() else f"a class in [0, {classes}) or ignore_index ({ignore_index})"
    bad = counted & (target.clamp(0, classes - 1) != target)
    check_values(bad, target, name, f"it must be {rule}", _BAD_LABEL)


def checked_labels(name: str, labels: Tensor, input: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """A label for each row of `input`, flattened, and which of them count."""
    check_integers(name, labels, input, 0)
    labels = labels.reshape(-1).long()
    counted = labels != ignore_index
    check_range(labels, counted, classes, ignore_index, name)
    return labels, counted


def checked_counted(name: str, labels: Tensor, input: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Which tokens count, flattened, by labels or by booleans."""
    if isinstance(labels, Tensor) and labels.dtype is torch.bool:
        check_integers(name, labels.to(torch.uint8), input, 0)
        return labels.reshape(-1).contiguous()
    return checked_labels(name, labels, input, classes, ignore_index)[1]


def checked_ids(name: str, ids: Tensor, input: Tensor, classes: int, counted: Tensor) -> Tensor:
    """`[tokens, K]`. Those of an ignored token may be anything."""
    check_integers(name, ids, input, 1)
    ids = ids.reshape(counted.shape[0], ids.shape[-1]).long()
    rule = "" if torch.compiler.is_compiling() else f"it must be a class in [0, {classes}), or -1 for padding"
    check_values(counted[:, None] & (ids.clamp(-1, classes - 1) != ids), ids, name, rule, _BAD_ID)
    return ids


def check_reduction(reduction: str, denominator: Tensor | float | None) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if denominator is not None and reduction != "mean":
        raise ValueError(f"denominator is given with reduction={reduction!r}; it replaces the count of 'mean' only")
    if isinstance(denominator, Tensor) and denominator.numel() != 1:
        raise ValueError(f"denominator has shape {tuple(denominator.shape)}; it must hold one number")


def inverse(count: Tensor | float, device: torch.device, dtype: torch.dtype) -> Tensor:
    """What turns a sum into a mean. A mean over nothing is 0, not 0/0."""
    if isinstance(count, Tensor):
        total = count.detach().to(device, dtype).reshape(())
    else:
        total = torch.full((), count, dtype=dtype, device=device)
    return total.reciprocal().nan_to_num(math.nan, 0.0, 0.0)


def reduction_factors(
    target: Tensor,
    counted: Tensor,
    class_weight: Tensor | None,
    reduction: str,
    denominator: Tensor | float | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """What multiplies the summed loss, and the summed z term."""
    if reduction != "mean":
        one = torch.ones((), dtype=dtype, device=target.device)
        return one, one
    per_token = inverse(counted.sum() if denominator is None else denominator, target.device, dtype)
    if denominator is None and class_weight is not None and not target.is_floating_point():
        weights = class_weight.to(dtype)[target.clamp(0, class_weight.shape[0] - 1)]
        return inverse(torch.where(counted, weights, 0).sum(), target.device, dtype), per_token
    return per_token, per_token


def reduced(
    losses: Tensor, reduction: str, denominator: Tensor | float | None, counted: Tensor | None = None
) -> Tensor:
    """The losses are already 0 where they are not counted."""
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if denominator is None:
        denominator = losses.numel() if counted is None else counted.sum()
    return losses.sum() * inverse(denominator, losses.device, losses.dtype)
