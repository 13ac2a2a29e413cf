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


def gated_mlp(
    options: GluOptions, x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, down_weight: Tensor
) -> Tensor:
    gate, up = F.linear(x, gate_weight), None if up_weight is None else F.linear(x, up_weight)
    return F.linear(glu(options, gate, up), down_weight)
