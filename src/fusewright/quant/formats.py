"""How one matrix is stored, and the rounding to it.

A format is "token", "tensor" or "static" for int8 with such activations, "fp8", or "int4/N" for groups of N.
"""

import re

import torch
from torch import Tensor

from fusewright.nn.int8 import ACTIVATIONS, Int8Linear, QuantizedLinear
from fusewright.nn.narrow import NarrowLinear
from fusewright.ops.fp8.products import E4M3
from fusewright.ops.int8.reference import LEAST_ABSMAX

FP8 = "fp8"
_CLIPS = tuple(1 - step / 40 for step in range(14))
"""The shares of a group's largest weight that its 4 bits may span."""


def is_format(value: object) -> bool:
    return value in (*ACTIVATIONS, FP8) or bool(re.fullmatch(r"int4/[1-9]\d*", str(value)))


def group_of(format: str) -> int | None:
    return int(format[5:]) if format.startswith("int4/") else None


def new_layer(format: str, inputs: int, outputs: int, device: torch.device, dtype: torch.dtype) -> QuantizedLinear:
    """Without a bias."""
    if format in ACTIVATIONS:
        return Int8Linear(inputs, outputs, False, activations=format, device=device)  # type: ignore[arg-type]
    return NarrowLinear(inputs, outputs, group_of(format), device, dtype)


def nearest(format: str, steps: Tensor) -> Tensor:
    """The levels, as floats, for values in units of their scale. It may write to `steps`."""
    if format == FP8:
        return steps.clamp_(-448, 448).to(E4M3).float()
    return steps.round_().clamp_(*((-8, 7) if group_of(format) else (-128, 127)))


def spread(scales: Tensor, width: int) -> Tensor:
    """Something that broadcasts over a row, from its groups' scales."""
    return scales if scales.shape[-1] == 1 else scales.repeat_interleave(width // scales.shape[-1], -1)


def levels(format: str, values: Tensor, scales: Tensor) -> Tensor:
    return nearest(format, values.float() / spread(scales, values.shape[-1]))


def _round_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = scale.to(dtype)
    return (narrow.view(torch.int16) + (narrow.float() < scale)).view(dtype).float()


def _step(format: str, absmax: Tensor) -> Tensor:
    return absmax.float().clamp(min=LEAST_ABSMAX) / (448 if format == FP8 else 7.5 if group_of(format) else 127)


def stored_scale(absmax: Tensor, format: str = "token") -> Tensor:
    """The step that reaches `absmax`, in float32, rounded up until both 16-bit dtypes hold it.

    Other loaders cast scales to the dtype that the model is served in, which need not be the one it was quantised in.
    """
    scale = _round_up(_step(format, absmax), torch.bfloat16)
    return torch.where(scale < 1, _round_up(scale, torch.float16), scale)


def group_scales(format: str, weight: Tensor, importance: Tensor | None = None) -> Tensor:
    """Of 4 bits: for each group, the clipping with the least squared error. `importance` weighs the columns."""
    groups = weight.unflatten(-1, (-1, group_of(format) or 0))
    weights = 1 if importance is None else importance.unflatten(-1, (-1, groups.shape[-1])).unsqueeze(-3)
    peaks = groups.abs().amax(-1, keepdim=True)
    best, least = peaks, torch.full_like(peaks, torch.inf)
    for clip in _CLIPS:
        scale = stored_scale(peaks * clip, format)
        error = nearest(format, groups / scale).mul_(scale).sub_(groups).square_().mul_(weights).sum(-1, keepdim=True)
        best, least = torch.where(error < least, scale, best), least.minimum(error)
    return best[..., 0]


def on_grid(format: str, values: Tensor, absmax: Tensor) -> Tensor:
    """The floats that quantising would leave. Groups of 4 bits take their own largest values."""
    if group := group_of(format):
        absmax = values.unflatten(-1, (-1, group)).abs().amax(-1).repeat_interleave(group, -1)
    scale = _step(format, absmax)
    return nearest(format, values / scale).mul_(scale)
