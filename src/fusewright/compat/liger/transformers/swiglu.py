"""Liger's SwiGLU MLPs, each built from a transformers config and with that model's parameter names."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.compat.liger.transformers._gated import ThreeProjections, check_silu

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

__all__ = [
    "LigerBlockSparseTop2MLP",
    "LigerExperts",
    "LigerFalconH1SwiGLUMLP",
    "LigerPhi3SwiGLUMLP",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerSwiGLUMLP",
    "LigerSwiGLUMLPForMuseGlimmer",
]


class LigerSwiGLUMLP(ThreeProjections):
    def __init__(self, config: "PreTrainedConfig", intermediate_size: int | None = None) -> None:
        check_silu(config)
        super().__init__(config, intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(fw.swiglu(self.gate_proj(x), self.up_proj(x)))


class LigerQwen3MoeSwiGLUMLP(LigerSwiGLUMLP):
    pass


class LigerSwiGLUMLPForMuseGlimmer(LigerSwiGLUMLP):
    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)


class LigerFalconH1SwiGLUMLP(ThreeProjections):
    """The config's `mlp_multipliers` scale the gate and the result, with its bias, which Liger leaves unscaled."""

    def __init__(self, config: "PreTrainedConfig") -> None:
        check_silu(config)
        super().__init__(config, bias=getattr(config, "mlp_bias", False))
        self.gate_multiplier, self.down_multiplier = map(float, config.mlp_multipliers)

    def forward(self, x: Tensor) -> Tensor:
        gated = fw.swiglu(self.gate_proj(x) * self.gate_multiplier, self.up_proj(x))
        return self.down_proj(gated) * self.down_multiplier  # as the model does


class LigerPhi3SwiGLUMLP(nn.Module):
    def __init__(self, config: "PreTrainedConfig") -> None:
        check_silu(config)
        super().__init__()
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, config.intermediate_size
        self.gate_up_proj = nn.Linear(self.hidden_size, 2 * self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(fw.swiglu(self.gate_up_proj(x)))


class LigerBlockSparseTop2MLP(nn.Module):
    """One of Mixtral's experts: `w1` is the gate, `w3` up and `w2` down."""

    def __init__(self, config: "PreTrainedConfig") -> None:
        check_silu(config)
        super().__init__()
        self.hidden_dim, self.ffn_dim = widen = config.hidden_size, config.intermediate_size
        self.w1, self.w2, self.w3 = (nn.Linear(a, b, bias=False) for a, b in (widen, widen[::-1], widen))

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(fw.swiglu(self.w1(x), self.w3(x)))


def _first_of(config: "PreTrainedConfig", *names: str) -> int:
    return getattr(config, next((name for name in names if hasattr(config, name)), names[-1]))


class LigerExperts(nn.Module):
    """Stacked experts, as transformers holds them. As there, the weights start uninitialised."""

    def __init__(self, config: "PreTrainedConfig") -> None:
        check_silu(config)
        super().__init__()
        self.num_experts = _first_of(config, "num_experts", "num_local_experts", "n_routed_experts")
        self.intermediate_dim = _first_of(config, "moe_intermediate_size", "intermediate_size")
        self.hidden_dim = config.hidden_size
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * self.intermediate_dim, self.hidden_dim))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, self.hidden_dim, self.intermediate_dim))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, indices, weights = (part.flatten(0, -2) for part in (hidden_states, top_k_index, top_k_weights))
        return fw.routed_experts(x, indices, weights, self.gate_up_proj, self.down_proj).reshape(hidden_states.shape)
