"""Gated activations as modules."""

from typing import Literal

from torch import Tensor, nn

from fusewright.ops.activation.api import geglu, swiglu
from fusewright.ops.common import check_choice


class SwiGLU(nn.Module):
    """`fusewright.swiglu` as a module."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return swiglu(gate, up)


class GeGLU(nn.Module):
    """`fusewright.geglu` as a module."""

    def __init__(self, *, approximate: Literal["tanh", "none"] = "tanh") -> None:
        super().__init__()
        check_choice("approximate", approximate, ("tanh", "none"))
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return geglu(gate, up, approximate=self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
