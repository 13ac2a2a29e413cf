"""The MLPs that Liger fuses with their products. They compute what its SwiGLU MLPs do."""

from typing import TYPE_CHECKING

from fusewright.compat.liger.transformers.swiglu import LigerFalconH1SwiGLUMLP, LigerSwiGLUMLP

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

__all__ = ["LigerFalconH1MLP", "LigerMLP"]


class LigerMLP(LigerSwiGLUMLP):
    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)


class LigerFalconH1MLP(LigerFalconH1SwiGLUMLP):
    pass
