"""Norms as modules. Their parameters are named as PyTorch's are, so state dicts carry over."""

from typing import Literal

import torch
from torch import Tensor, nn

from fusewright.ops.norm.api import Cast, add_rms_norm, layer_norm, rms_norm

Device = torch.device | str | None


def _parameter(present: bool, width: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(width, device=device, dtype=dtype)) if present else None


class _RMSNormBase(nn.Module):
    def __init__(
        self,
        width: int,
        *,
        eps: float = 1e-6,
        offset: float = 0.0,
        cast: Cast = "last",
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.width, self.eps, self.offset, self.cast = width, eps, offset, cast
        self.weight = _parameter(elementwise_affine, width, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 1 - self.offset)

    def extra_repr(self) -> str:
        return f"{self.width}, eps={self.eps}, offset={self.offset}, cast={self.cast!r}"


class RMSNorm(_RMSNormBase):
    """`fusewright.rms_norm` as a module, called as `norm(x)` or `norm(x, gate)`. The scale starts at 1."""

    def __init__(
        self,
        width: int,
        *,
        eps: float = 1e-6,
        offset: float = 0.0,
        cast: Cast = "last",
        gate_activation: Literal["silu", "sigmoid"] = "silu",
        gate_position: Literal["after", "before"] = "after",
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            width, eps=eps, offset=offset, cast=cast, elementwise_affine=elementwise_affine, device=device, dtype=dtype
        )
        self.gate_activation, self.gate_position = gate_activation, gate_position

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return rms_norm(
            x,
            self.weight,
            eps=self.eps,
            offset=self.offset,
            cast=self.cast,
            gate=gate,
            gate_activation=self.gate_activation,
            gate_position=self.gate_position,
        )


class AddRMSNorm(_RMSNormBase):
    """`fusewright.add_rms_norm` as a module: `normed, residual = norm(x, residual)`."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return add_rms_norm(x, residual, self.weight, eps=self.eps, offset=self.offset, cast=self.cast)


class LayerNorm(nn.Module):
    """`fusewright.layer_norm` as a module."""

    def __init__(
        self,
        width: int,
        *,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.width, self.eps = width, eps
        self.weight = _parameter(elementwise_affine, width, device, dtype)
        self.bias = _parameter(elementwise_affine and bias, width, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{self.width}, eps={self.eps}"
