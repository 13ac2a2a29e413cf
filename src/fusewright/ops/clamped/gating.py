"""`activation(min(gate, limit)) * (clamp(up, ±limit) + offset)` in plain PyTorch.

A value exactly at the limit gets its gradient, on every backend. PyTorch 2.13 agrees, and 2.16 gives it none.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.reference import situ_factors
from fusewright.ops.common import check_numbers

_APPROXIMATE = {"gelu": "none", "gelu_tanh": "tanh"}


class Gating(NamedTuple):
    activation: str = "silu"
    """"silu", "gelu", "gelu_tanh", "relu2", or "situ", which caps up too and has no limit or offset."""
    layout: str = "halves"
    """"halves", with the gate first; "interleaved", with the gate in the even columns; or "ungated"."""
    alpha: float = 1.0
    """SiLU is `x * sigmoid(alpha * x)`."""
    limit: float = 0.0
    """0 for none."""
    offset: float = 0.0


def checked_constants(alpha: float, limit: float | None) -> tuple[float, float]:
    check_numbers(alpha=alpha, limit=limit)
    if not -math.inf < alpha < math.inf:
        raise ValueError(f"alpha is {alpha}; it must be finite")
    if limit is not None and not limit > 0:
        raise ValueError(f"limit is {limit}; it must be positive, or None")
    return float(alpha), 0.0 if limit is None or limit == math.inf else float(limit)


def _parts(gating: Gating, both: Tensor) -> Sequence[Tensor]:
    half = both.shape[-1] // 2
    if gating.layout == "interleaved":
        return both.unflatten(-1, (half, 2)).unbind(-1)
    return (both, both) if gating.layout == "ungated" else both.split([half, half], -1)


def _factors(gating: Gating, both: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The clamped gate, its activation, and what that is multiplied by."""
    gate, up = _parts(gating, both)
    if gating.activation == "situ":
        return gate, *situ_factors(gate, up)
    if gating.limit:
        gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    if gating.activation == "silu":
        value = F.silu(gate) if gating.alpha == 1 else gate * torch.sigmoid(gating.alpha * gate)
    elif gating.activation == "relu2":
        value = gate.relu().square()
    else:
        value = F.gelu(gate, approximate=_APPROXIMATE[gating.activation])
    return gate, value, None if gating.layout == "ungated" else up + gating.offset if gating.offset else up


def gated(gating: Gating, both: Tensor) -> Tensor:
    _, value, up = _factors(gating, both)
    return value if up is None else value * up


def gated_with_gradient(gating: Gating, both: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """For a backward pass, inside which autograd may be out of reach."""
    gate, value, up = _factors(gating, both)
    dvalue, dboth = grad if up is None else grad * up, torch.empty_like(both)
    if gating.activation == "silu":
        dgate = torch.ops.aten.silu_backward(dvalue, gate if gating.alpha == 1 else gating.alpha * gate)
    elif gating.activation == "relu2":
        dgate = 2 * dvalue * gate.relu()
    elif gating.activation == "situ" and up is not None:
        s = gate.sigmoid()
        dgate = dvalue * ((1 - (gate / 4).tanh().square()) * s + value * (1 - s))
        grad = grad * (1 - (up / 25).square())
    else:
        dgate = torch.ops.aten.gelu_backward(dvalue, gate, approximate=_APPROXIMATE[gating.activation])
    (raw_gate, raw_up), outs = _parts(gating, both), _parts(gating, dboth)
    outs[0].copy_(dgate.masked_fill_(raw_gate > gating.limit, 0) if gating.limit else dgate)
    if up is None:
        return value, dboth
    torch.mul(grad, value, out=outs[1])
    if gating.limit:
        outs[1].masked_fill_(raw_up.abs() > gating.limit, 0)
    return value * up, dboth
