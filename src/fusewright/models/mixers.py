"""The layers that mix tokens: Kimi Delta Attention on a transformers cache, and gated latent attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from fusewright.models.config import KdaHybridConfig
from fusewright.models.joined import run_joined
from fusewright.models.sequences import Sequences
from fusewright.nn.kda import KDACache, KimiDeltaAttention
from fusewright.nn.norm import RMSNorm
from fusewright.ops.attention.api import attention
from fusewright.ops.attention.split import across_ranks
from fusewright.ops.packing import end_to_end

_CONVOLVED = ("q", "k", "v")
_LATENT_EPS = 1e-6
"""Kimi Linear's, whatever `rms_norm_eps` is."""


class DeltaAttention(KimiDeltaAttention):
    def __init__(self, config: KdaHybridConfig, index: int) -> None:
        bound, gate = config.linear_lower_bound, config.linear_output_gate
        super().__init__(
            config.hidden_size, head_dim=config.linear_head_dim, num_heads=config.linear_num_heads,
            conv_size=config.linear_conv_kernel_dim, safe_gate=bound is not None, lower_bound=bound,
            output_gate=gate, layer_idx=index, norm_eps=config.rms_norm_eps,  # type: ignore[arg-type]
        )  # fmt: skip

    def forward(self, x: Tensor, sequences: Sequences, cache: Cache | None) -> Tensor:  # type: ignore[override]
        own = None if cache is None else self._read(cache)
        if sequences.real is not None:
            y = super().forward(x, sequences.real, cache=own)
        else:
            rows = x if sequences.bounds is None else end_to_end(x)
            gate = self.g_proj[0] if isinstance(self.g_proj, nn.Sequential) else self.g_proj
            readers = self.q_proj, self.k_proj, self.v_proj, self.f_proj[0], self.b_proj, gate
            y = run_joined(
                readers, rows, partial(self._mix, rows, own, sequences.bounds, rows.shape[1], sequences.pieces)
            )
        if own is not None:
            self._write(cache, own, x.shape[1])
        return y.view(x.shape)

    def _write(self, cache: Cache, own: KDACache, tokens: int) -> None:
        last_inputs = torch.cat([own.states[name] for name in _CONVOLVED], 1)
        cache.update_conv_state(last_inputs, self.layer_idx)
        cache.update_recurrent_state(own.states["recurrent"], self.layer_idx)
        # transformers 5.27 takes the convolution's update for the tokens seen.
        if (seen := getattr(cache.layers[self.layer_idx], "cumulative_length_linear", None)) is not None:
            seen += tokens - last_inputs.shape[2]

    def _read(self, cache: Cache) -> KDACache:
        if not cache.has_previous_state(self.layer_idx):
            return KDACache()
        layer = cache.layers[self.layer_idx]
        states = {"recurrent": layer.recurrent_states[0]}
        states |= zip(_CONVOLVED, layer.conv_states[0].chunk(3, 1), strict=True)
        # transformers overwrites its states in place, and a backward pass would read them.
        return KDACache({name: state.clone() for name, state in states.items()} if torch.is_grad_enabled() else states)


class LatentAttention(nn.Module):
    """Multi-head latent attention with no positional encoding. The cache holds the latents, not the heads."""

    def __init__(self, config: KdaHybridConfig, index: int) -> None:
        super().__init__()
        linear, hidden, heads = partial(nn.Linear, bias=False), config.hidden_size, config.num_attention_heads
        self.index, self.heads = index, heads
        self.latent_sizes = config.kv_lora_rank, config.qk_rope_head_dim
        self.head_sizes = config.qk_nope_head_dim, config.v_head_dim
        queries, rank = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim), config.q_lora_rank
        self.q_proj = linear(hidden, queries) if rank is None else None
        if rank is not None:
            self.q_a_proj, self.q_a_layernorm = linear(hidden, rank), RMSNorm(rank, eps=_LATENT_EPS)
            self.q_b_proj = linear(rank, queries)
        self.kv_a_proj_with_mqa = linear(hidden, sum(self.latent_sizes))
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, eps=_LATENT_EPS)
        self.kv_b_proj = linear(config.kv_lora_rank, heads * sum(self.head_sizes))
        self.g_proj = linear(hidden, heads * config.v_head_dim) if config.attention_output_gate else None
        self.o_proj = linear(heads * config.v_head_dim, hidden)

    def forward(self, x: Tensor, sequences: Sequences, cache: Cache | None) -> Tensor:
        rows = end_to_end(x) if sequences.flat else x
        readers = [child for child in (self.q_proj or self.q_a_proj, self.kv_a_proj_with_mqa, self.g_proj) if child]
        return run_joined(readers, rows, partial(self._mix, rows, sequences, cache)).view(x.shape)  # type: ignore[no-any-return]

    def _mix(self, x: Tensor, sequences: Sequences, cache: Cache | None) -> Tensor:
        q = self.q_proj(x) if self.q_proj else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        latent, shared = self.kv_a_proj_with_mqa(x).split(self.latent_sizes, 2)
        latent = self.kv_a_layernorm(latent)
        if cache is not None:
            latent, shared = (part[:, 0] for part in cache.update(latent[:, None], shared[:, None], self.index))
            if latent.shape[1] != sequences.keys:
                raise ValueError(f"the cache is a {type(cache).__name__} of fixed size; use a DynamicCache")
        k, v = self.kv_b_proj(latent).unflatten(2, (self.heads, -1)).split(self.head_sizes, 3)
        k = torch.cat([k, shared[:, :, None].expand(-1, -1, self.heads, -1)], 3)
        heads = (part.transpose(1, 2) for part in (q.unflatten(2, (self.heads, -1)), k, v))
        attend: Any = attention if sequences.pieces is None else partial(across_ranks, sequences.pieces.split)
        y = attend(*heads, plan=sequences.plan).transpose(1, 2).flatten(2)
        return self.o_proj(y * self.g_proj(x).sigmoid() if self.g_proj else y)  # type: ignore[no-any-return]
