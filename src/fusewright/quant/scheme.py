"""Which values share a scale, and how weights are rounded."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fusewright.nn.int8 import Activations
from fusewright.ops.int8.reference import LEAST_ABSMAX

Level = Literal["O1", "O2", "O3"]
LEVELS: dict[str | None, Activations] = {None: "token", "O1": "token", "O2": "tensor", "O3": "static"}
_WORDS = {"token": "per-token", "tensor": "per-tensor dynamic", "static": "per-tensor static"}


class Scheme(NamedTuple):
    per_channel: bool
    activations: Activations

    def __str__(self) -> str:
        return f"per-{'channel' if self.per_channel else 'tensor'} weights, {_WORDS[self.activations]} activations"


def _round_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = scale.to(dtype)
    return (narrow.view(torch.int16) + (narrow.float() < scale)).view(dtype).float()


def stored_scale(absmax: Tensor) -> Tensor:
    """`absmax / 127` in float32, rounded up until both 16-bit dtypes hold it.

    Other loaders cast scales to the dtype that the model is served in, which need not be the one it was quantised in.
    """
    scale = _round_up(absmax.float().clamp(min=LEAST_ABSMAX) / 127, torch.bfloat16)
    return torch.where(scale < 1, _round_up(scale, torch.float16), scale)


def to_int8(values: Tensor, scale: Tensor) -> Tensor:
    return (values.float() / scale).round_().clamp_(-128, 127).to(torch.int8)


def on_grid(values: Tensor, absmax: Tensor) -> Tensor:
    """The floats that quantising would leave."""
    scale = absmax.clamp(min=LEAST_ABSMAX) / 127
    return (values / scale).round_().clamp_(-128, 127).mul_(scale)
