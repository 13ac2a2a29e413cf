"""Liger's GeGLU MLP."""

from typing import TYPE_CHECKING

from torch import Tensor

from fusewright.compat.liger.transformers._gated import ThreeProjections
from fusewright.compat.liger.transformers.functional import liger_geglu

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

__all__ = ["LigerGEGLUMLP"]


class LigerGEGLUMLP(ThreeProjections):
    """As in Liger, the GELU is the tanh approximation, whatever the config says."""

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(liger_geglu(self.gate_proj(x), self.up_proj(x)))
