"""Gated activations in plain PyTorch: their definition, and the backend of last resort."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class GluOptions(NamedTuple):
    activation: str
    """"silu", "gelu" or "gelu_tanh"."""


def glu(options: GluOptions, gate: Tensor, up: Tensor | None) -> Tensor:
    if up is None:
        half = gate.shape[-1] // 2
        gate, up = gate.split([half, half], dim=-1)
    if options.activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if options.activation == "gelu_tanh" else "none") * up
