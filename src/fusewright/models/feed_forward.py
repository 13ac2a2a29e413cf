"""The dense feed-forward layer, and the latent mixture of experts with its load balancing."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.hf.block.projections import mlp_of
from fusewright.hf.recipe import asks_for_fp8
from fusewright.models.config import KdaHybridConfig
from fusewright.nn.norm import RMSNorm
from fusewright.ops.activation.api import situ_glu, swiglu
from fusewright.ops.block.api import gated_mlp
from fusewright.ops.common import compute_dtype, without_autocast
from fusewright.ops.moe.api import routed_experts

_linear = partial(nn.Linear, bias=False)


class GatedMLP(nn.Module):
    def __init__(self, config: KdaHybridConfig, inner: int) -> None:
        super().__init__()
        self.activation = config.hidden_act
        self.gate_proj, self.up_proj = _linear(config.hidden_size, inner), _linear(config.hidden_size, inner)
        self.down_proj = _linear(inner, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = layers = self.gate_proj, self.up_proj, self.down_proj
        if not (torch.compiler.is_compiling() or isinstance(found := mlp_of(layers, x, self.training), str)):
            return gated_mlp(x, found, self.activation)
        return down((situ_glu if self.activation == "situ" else swiglu)(gate(x), up(x)))  # type: ignore[no-any-return]


class Router(nn.Module):
    """Chooses by sigmoid score plus a bias, and weighs by the score alone."""

    e_score_correction_bias: Tensor

    def __init__(self, config: KdaHybridConfig) -> None:
        super().__init__()
        self.choices, self.scale = config.num_experts_per_tok, config.routed_scaling_factor
        self.weight = nn.Parameter(torch.empty(config.num_local_experts, config.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.num_local_experts, dtype=torch.float32))
        self.load: Tensor | None = None
        """Each expert's tokens since the last balancing. As a buffer, DDP would overwrite it with the first rank's."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        wide = compute_dtype(x.dtype)
        with without_autocast(x):
            scores = F.linear(x.to(wide), self.weight.to(wide)).sigmoid()
        indices = (scores + self.e_score_correction_bias).topk(self.choices, sorted=False).indices
        # A checkpoint's second run takes place inside a backward pass, and must not count again.
        if self.training and (torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1):
            chosen = indices.flatten()
            load = chosen.new_zeros(len(self.weight)) if self.load is None else self.load.to(chosen.device)
            self.load = load.index_add(0, chosen, torch.ones_like(chosen))
        weights = scores.gather(-1, indices)
        return indices, weights * (self.scale / (weights.sum(-1, keepdim=True) + 1e-20))


@torch.no_grad()
def balance(routers: Sequence[Router], rate: float) -> None:
    """Moves each expert's bias by `rate` towards an even load, summed over all ranks."""
    if not routers:
        return
    biases = [router.e_score_correction_bias for router in routers]
    none = torch.zeros_like(biases[0], dtype=torch.int64)
    loads = torch.stack([none if router.load is None else router.load.to(none.device) for router in routers])
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(loads)
    directions = (loads.sum(1, keepdim=True) - loads.shape[1] * loads).sign()
    for router, bias, direction in zip(routers, biases, directions, strict=True):
        bias.add_(direction.to(bias.device), alpha=rate)
        router.load = None


class Experts(nn.Module):
    def __init__(self, config: KdaHybridConfig, width: int) -> None:
        super().__init__()
        count, inner = config.num_local_experts, config.moe_intermediate_size
        self.activation: Any = config.hidden_act
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, inner))

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        options: Any = {"activation": self.activation, "precision": "fp8" if asks_for_fp8(self) else None}
        return routed_experts(x, indices, weights, self.gate_up_proj, self.down_proj, **options)


class MixtureOfExperts(nn.Module):
    """Routed experts, at a latent width if there is one, plus shared experts. Those and the router see full width."""

    def __init__(self, config: KdaHybridConfig) -> None:
        super().__init__()
        hidden, latent = config.hidden_size, config.moe_latent_size
        self.gate = Router(config)
        self.to_latent = _linear(hidden, latent) if latent else nn.Identity()
        self.experts = Experts(config, latent or hidden)
        self.latent_norm = RMSNorm(latent, eps=config.rms_norm_eps) if latent else nn.Identity()
        self.from_latent = _linear(latent, hidden) if latent else nn.Identity()
        shared = config.n_shared_experts * config.moe_intermediate_size
        self.shared_experts = GatedMLP(config, shared) if shared else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.from_latent(self.latent_norm(self.experts(self.to_latent(x), *self.gate(x))))
        return y + self.shared_experts(x) if self.shared_experts else y  # type: ignore[no-any-return]
