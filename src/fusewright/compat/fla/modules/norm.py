"""The gated norm that follows a delta rule."""

from typing import Any

import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.nn.norm import Device
from fusewright.ops.common import check_choice

__all__ = ["FusedRMSNormGated"]


class FusedRMSNormGated(nn.Module):
    """`rms_norm(x + residual) * weight * activation(g)`. With `prenorm` the sum is returned too."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, ("swish", "silu", "sigmoid"))
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.eps, self.activation, self.bias = eps, activation, None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype)) if elementwise_affine else None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        total = x if residual is None else x + residual
        activation: Any = "sigmoid" if self.activation == "sigmoid" else "silu"
        y = fw.rms_norm(
            total, self.weight, eps=self.eps, gate=g.reshape(x.shape), gate_activation=activation, out_dtype=x.dtype
        )
        if not prenorm:
            return y
        return y, total.to(residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype)
