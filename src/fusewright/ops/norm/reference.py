"""The norms in plain PyTorch: their definition, and the backend of last resort."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common import compute_dtype


class NormOptions(NamedTuple):
    eps: float
    out_dtype: torch.dtype
    center: bool = False
    offset: float = 0.0
    cast_before_weight: bool = False
    gate_activation: str = "silu"
    gate_before: bool = False


def norm(
    options: NormOptions,
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, ...]:
    """Returns `(normed,)`, or `(normed, x + residual)` when there is a residual."""
    if residual is not None:
        x = x + residual
    wide = compute_dtype(x.dtype, options.out_dtype)
    y = x.to(wide)
    if options.center:
        weight, bias = (None if t is None else t.to(wide) for t in (weight, bias))
        return (F.layer_norm(y, y.shape[-1:], weight, bias, options.eps).to(options.out_dtype),)

    if gate is not None:
        gate = F.silu(gate.to(wide)) if options.gate_activation == "silu" else torch.sigmoid(gate.to(wide))
        if options.gate_before:
            y = y * gate
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + options.eps)
    if options.cast_before_weight:
        y = y.to(x.dtype)
    if weight is not None:
        y = y * (weight.to(wide) + options.offset if options.offset else weight)
    if gate is not None and not options.gate_before:
        y = y * gate
    y = y.to(options.out_dtype)
    return (y,) if residual is None else (y, x)
