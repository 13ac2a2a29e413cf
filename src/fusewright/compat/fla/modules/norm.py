"""The gated norm that follows a delta rule."""

from typing import Literal

import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.nn.norm import Device
from fusewright.ops.common import check_choice

__all__ = ["FusedLayerNormGated", "FusedRMSNormGated"]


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
        self.eps, self.activation = eps, activation
        self.bias: nn.Parameter | None = None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype)) if elementwise_affine else None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _gated(self, x: Tensor, g: Tensor, activation: Literal["silu", "sigmoid"], dtype: torch.dtype) -> Tensor:
        return fw.rms_norm(x, self.weight, eps=self.eps, gate=g, gate_activation=activation, out_dtype=dtype)

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        y = self._gated(total, g.reshape(x.shape), "sigmoid" if self.activation == "sigmoid" else "silu", x.dtype)
        if not prenorm:
            return y
        return y, total.to(residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype)


class FusedLayerNormGated(FusedRMSNormGated):
    """The same around a layer norm. Its gate is a step of its own."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        activation: str = "swish",
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps, activation, device, dtype)
        if elementwise_affine and bias:
            self.bias = nn.Parameter(torch.zeros(hidden_size, device=device, dtype=dtype))

    def _gated(self, x: Tensor, g: Tensor, activation: Literal["silu", "sigmoid"], dtype: torch.dtype) -> Tensor:
        y = fw.layer_norm(x, self.weight, self.bias, eps=self.eps)
        return (y * g.sigmoid() if activation == "sigmoid" else fw.swiglu(g, y.to(g.dtype))).to(dtype)
