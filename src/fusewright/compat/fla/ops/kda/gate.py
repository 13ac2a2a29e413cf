"""The gate as a step of its own. `use_gate_in_kernel=True` spares its pass over memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["fused_kda_gate"]


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The log decay, for g of `[..., heads, K]`."""
    raw = g.float() if dt_bias is None else g.float() + dt_bias.view(g.shape[-2:])
    rate = 1.0 if A_log is None else A_log.float().exp().view(-1, 1)
    return (-rate * F.softplus(raw) if lower_bound is None else lower_bound * (rate * raw).sigmoid()).to(output_dtype)
