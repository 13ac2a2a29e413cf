"""Gated activations in plain PyTorch: their definition, and the backend of last resort."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common import compute_dtype


class GluOptions(NamedTuple):
    activation: str
    """"silu", "gelu", "gelu_tanh" or "situ"."""


def situ_factors(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return 4 * (gate / 4).tanh() * gate.sigmoid(), 25 * (up / 25).tanh()


def glu(options: GluOptions, gate: Tensor, up: Tensor | None) -> Tensor:
    if up is None:
        half = gate.shape[-1] // 2
        gate, up = gate.split([half, half], dim=-1)
    if options.activation == "situ":
        dtype = torch.promote_types(gate.dtype, up.dtype)
        return torch.mul(*situ_factors(gate.to(compute_dtype(dtype)), up.to(compute_dtype(dtype)))).to(dtype)
    if options.activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if options.activation == "gelu_tanh" else "none") * up
