"""One layer of the hybrid, and how its sublayers read what came before them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from fusewright.models.config import KdaHybridConfig
from fusewright.models.feed_forward import GatedMLP, MixtureOfExperts
from fusewright.models.mixers import DeltaAttention, LatentAttention
from fusewright.models.sequences import Sequences
from fusewright.ops.norm.api import rms_norm
from fusewright.ops.residual.api import attention_residual, read_and_pass_on


class Reader(nn.Module):
    """A sublayer's normalised input, from the finished blocks `[count, B, T, hidden]` and the current block's sum.

    Without attention residuals there are no blocks, and that sum is the usual residual stream.
    """

    def __init__(self, config: KdaHybridConfig, last: bool = False) -> None:
        super().__init__()
        self.eps, self.last = config.rms_norm_eps, last
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        if config.residual_block_layers:
            self.query = nn.Parameter(torch.zeros(config.hidden_size))
            self.key_weight = nn.Parameter(torch.ones(config.hidden_size))

    def forward(self, blocks: Tensor | None, total: Any) -> tuple[Tensor, Any, Any]:
        """Also returns its arguments, for the next reader."""
        if blocks is None:
            return rms_norm(total, self.weight, eps=self.eps), None, total
        query = self.query * self.key_weight
        if self.last:
            return attention_residual(blocks, query, partial=total, norm_weight=self.weight, eps=self.eps), None, None
        return read_and_pass_on(blocks, query, total, self.weight, self.eps)


class KdaHybridLayer(GradientCheckpointingLayer):
    def __init__(self, config: KdaHybridConfig, index: int) -> None:
        super().__init__()
        assert config.layer_types is not None
        every = config.residual_block_layers
        self.starts_block = bool(every and index and index % every == 0)
        full = config.layer_types[index] == "full_attention"
        dense = not config.num_local_experts or index < config.first_k_dense_replace
        self.input_layernorm = Reader(config)
        self.self_attn = (LatentAttention if full else DeltaAttention)(config, index)
        self.post_attention_layernorm = Reader(config)
        self.mlp = GatedMLP(config, config.intermediate_size) if dense else MixtureOfExperts(config)

    def forward(
        self, blocks: Any, total: Tensor | None, sequences: Sequences, cache: Cache | None
    ) -> tuple[Any, Tensor]:
        if self.starts_block and total is not None:
            blocks, total = torch.cat([blocks, total[None]]), None
        x, blocks, total = self.input_layernorm(blocks, total)
        update = self.self_attn(x, sequences, cache)
        x, blocks, total = self.post_attention_layernorm(blocks, update if total is None else total + update)
        return blocks, total + self.mlp(x)
