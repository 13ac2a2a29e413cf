"""From trained float32 weights to a checkpoint's dtype. Rounding to the nearest would drop the smaller updates."""

import re
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusewright.train.parking import Park

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def rounded_at_random(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """float32 to one of its two neighbours in `dtype`, with no error on average."""
    if dtype not in _DROPPED_BITS:
        return weight.to(dtype)
    if dtype is torch.float16:
        # Its subnormals keep fewer bits, but are spaced as its least normal numbers are. So they are rounded there.
        least = torch.finfo(dtype).smallest_normal
        lift = torch.where(weight.abs() < least, least, 0.0).copysign_(weight)
        rounded = _drop_bits(weight + lift, _DROPPED_BITS[dtype]).sub_(lift).to(dtype)
        return rounded.where(rounded.isfinite(), weight.to(dtype))  # the largest number's neighbour is infinite
    return _drop_bits(weight, _DROPPED_BITS[dtype]).to(dtype)


def _drop_bits(weight: Tensor, count: int) -> Tensor:
    bits, step = weight.view(torch.int32), 1 << count
    return ((bits + torch.randint_like(bits, step)) & -step).view(torch.float32)


def narrow(model: "PreTrainedModel", dtype: torch.dtype, seed: int, only_matrices: bool, park: Park | None) -> None:
    """In place, but for the weights that transformers loads in float32 under any dtype.

    If `only_matrices` were trained, the rest go to the nearest, as on loading.
    """
    kept = [
        *(model._keep_in_fp32_modules_strict or ()),
        *list(model._keep_in_fp32_modules or ()) * (dtype is torch.float16),
    ]
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.dtype is torch.float32 and not any(re.search(part, name) for part in kept):
            is_trained = weight.dim() > 1 or not only_matrices
            rounded = rounded_at_random(weight.data, dtype) if is_trained else weight.data.to(dtype)
            weight.data = park(rounded) if park else rounded
