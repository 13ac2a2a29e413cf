"""Liger's MLPs that go a tile of tokens at a time, and compute each again in the backward pass."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.compat.liger.transformers._gated import ThreeProjections, check_silu
from fusewright.compat.liger.transformers.functional import liger_geglu
from fusewright.ops.common import check_choice

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

__all__ = ["LigerTiledGEGLUMLP", "LigerTiledSwiGLUMLP"]


class _Tiled(ThreeProjections):
    def __init__(
        self, config: "PreTrainedConfig", num_shards: int | None, gate: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        super().__init__(config)
        self.num_shards, self._gate = num_shards, gate

    def _tile(self, x: Tensor) -> Tensor:
        return self.down_proj(self._gate(self.gate_proj(x), self.up_proj(x)))

    def forward(self, x: Tensor) -> Tensor:
        tiles = x.chunk(max(1, self.num_shards or math.ceil(x.shape[-2] / self.hidden_size)), -2)
        return torch.cat([checkpoint(self._tile, tile, use_reentrant=False) for tile in tiles], -2)


class LigerTiledGEGLUMLP(_Tiled):
    def __init__(self, config: "PreTrainedConfig", num_shards: int | None = None) -> None:
        check_choice(
            "config.hidden_act", getattr(config, "hidden_act", "gelu"), ("gelu", "gelu_new", "gelu_pytorch_tanh")
        )
        super().__init__(config, num_shards, liger_geglu)


class LigerTiledSwiGLUMLP(_Tiled):
    def __init__(self, config: "PreTrainedConfig", num_shards: int | None = None) -> None:
        check_silu(config)
        super().__init__(config, num_shards, fw.swiglu)
