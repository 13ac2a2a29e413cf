"""The Kimi Delta Attention layer. Its parameters are named as FLA's are, so state dicts carry over."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fusewright.nn.norm import Device, RMSNorm
from fusewright.ops import packing
from fusewright.ops.common import check_choice, check_float
from fusewright.ops.convolution.api import causal_conv1d
from fusewright.ops.kda.api import chunk_kda, fused_recurrent_kda
from fusewright.ops.kda.checks import MAX_KEY_SIZE, check_bound
from fusewright.ops.split import Group, Pieces, pieces_for


def _is_writable(state: Tensor) -> bool:
    if state.requires_grad or not state.is_contiguous():
        return False
    return torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not state.is_inference()


@dataclass
class KDACache:
    """What one layer remembers between calls. It starts empty, and its size does not grow with the tokens.

    It serves one layer and one batch. Under `no_grad` the new states are copied into it once the call has succeeded,
    so a CUDA graph can replay a decoding step. A call with a cache raises under activation checkpointing, which
    would run it again on the later state.
    """

    states: dict[str, Tensor] = field(default_factory=dict)
    """"recurrent", `[N, HV, V, K]`, and with a convolution "q", "k" and "v", each `[N, D, W]`."""

    def _check(self, sequences: int) -> None:
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "activation checkpointing would run the layer again on a cache that has moved on, and give wrong "
                "gradients; do not checkpoint a call that has a cache"
            )
        for state in self.states.values():
            if state.shape[0] != sequences:
                raise ValueError(
                    f"cache holds {state.shape[0]} sequences but the call has {sequences}; use a new cache"
                )

    def _update(self, states: dict[str, Tensor]) -> None:
        for name, new in states.items():
            old = self.states.get(name)
            if old is None or torch.is_grad_enabled() or not _is_writable(old):
                self.states[name] = new
            else:
                old.copy_(new)  # a replayed CUDA graph needs the same addresses


class _ShortConvolution(nn.Conv1d):
    def forward(self, x: Tensor, **options: Any) -> Any:  # type: ignore[override]
        return causal_conv1d(x, self.weight, self.bias, activation="silu", **options)


class KimiDeltaAttention(nn.Module):
    """Projections, short convolutions, `chunk_kda`, a gated norm and the output projection, on `[B, T, hidden_size]`.

    It has the constructor options and the parameter names of FLA's layer. `A_log` and `dt_bias` are made in float32,
    whatever `dtype` says, but a later `.to(dtype)` rounds them. Keep them out of weight decay.

    Args:
        expand_v: a value head has `head_dim * expand_v` features.
        num_v_heads: a multiple of `num_heads`, and by default the same.
        mode: "fused_recurrent" always calls `fused_recurrent_kda`. "chunk" does so only to decode 64 tokens or fewer.
        lower_bound: chooses the bounded gate in place of the softplus one. `safe_gate` needs one in [-5, 0).
        output_gate: FLA's "low_rank_bias", Kimi Linear's "low_rank", or Kimi K3's "full_rank".
        layer_idx: only kept, for a caller that holds one cache for each layer.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        *,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: Literal["chunk", "fused_recurrent"] = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        output_gate: Literal["low_rank_bias", "low_rank", "full_rank"] = "low_rank_bias",
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        heads, width = num_heads if num_v_heads is None else num_v_heads, round(head_dim * expand_v)
        check_choice("mode", mode, ("chunk", "fused_recurrent"))
        check_choice("output_gate", output_gate, ("low_rank_bias", "low_rank", "full_rank"))
        if min(num_heads, heads) < 1 or heads % num_heads:
            raise ValueError(f"num_v_heads is {heads}; it must be a positive multiple of num_heads, {num_heads}")
        if width < 1 or not math.isclose(width, head_dim * expand_v):
            raise ValueError(f"expand_v is {expand_v}; times head_dim, {head_dim}, it must be a positive whole number")
        if not 1 <= head_dim <= MAX_KEY_SIZE:
            raise ValueError(f"head_dim is {head_dim}; it must be from 1 to {MAX_KEY_SIZE}")
        if use_short_conv and conv_size < 1:
            raise ValueError(f"conv_size is {conv_size}; it must be positive, or set use_short_conv=False")
        check_bound(lower_bound, safe_gate)
        self.hidden_size, self.head_dim, self.num_heads, self.num_v_heads = hidden_size, head_dim, num_heads, heads
        self.mode, self.use_short_conv, self.layer_idx = mode, use_short_conv, layer_idx
        self.allow_neg_eigval, self.safe_gate, self.lower_bound = allow_neg_eigval, safe_gate, lower_bound

        def linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias, device, dtype)

        def convolution(size: int) -> _ShortConvolution:
            return _ShortConvolution(size, size, conv_size, groups=size, bias=conv_bias, device=device, dtype=dtype)

        sizes = num_heads * head_dim, num_heads * head_dim, heads * width
        self.q_proj, self.k_proj, self.v_proj = (linear(hidden_size, size) for size in sizes)
        if use_short_conv:
            self.q_conv1d, self.k_conv1d, self.v_conv1d = map(convolution, sizes)
        self.f_proj = nn.Sequential(linear(hidden_size, width), linear(width, heads * head_dim))
        self.b_proj = linear(hidden_size, heads)
        self.A_log = nn.Parameter(torch.empty(heads, device=device, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(heads * head_dim, device=device, dtype=torch.float32))
        self.g_proj = (
            linear(hidden_size, heads * width)
            if output_gate == "full_rank"
            else nn.Sequential(linear(hidden_size, width), linear(width, heads * width, output_gate == "low_rank_bias"))
        )
        self.o_norm = RMSNorm(width, eps=norm_eps, gate_activation="sigmoid", device=device, dtype=dtype)
        self.o_proj = linear(heads * width, hidden_size)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv1d):
                module.weight.normal_(std=0.02)
                if module.bias is not None:
                    module.bias.zero_()
        self.o_norm.reset_parameters()
        for parameter, values in self._initial_decay():
            parameter.copy_(values)

    def _initial_decay(self) -> list[tuple[Tensor, Tensor]]:
        rates = torch.zeros_like(self.A_log) if self.safe_gate else torch.empty_like(self.A_log).uniform_(1, 16).log()
        steps = torch.empty_like(self.dt_bias).uniform_(math.log(0.001), math.log(0.1)).exp()
        return [(self.A_log, rates), (self.dt_bias, steps.expm1().log())]  # softplus of the bias is the step

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        cache: KDACache | None = None,
        cu_seqlens: Tensor | None = None,
        group: Group = None,
    ) -> Tensor:
        """The output at a padded token is zero, and no other token sees it.

        Args:
            attention_mask: `[B, T]`, zero at padding, anywhere. A longer one also covers earlier calls: its end counts.
            cache: read, and then updated once the call has succeeded.
            cu_seqlens: `[N + 1]` boundaries of the sequences packed into a batch of 1, in place of a mask.
                The convolutions keep them apart too.
            group: the process group over which the sequences are split, as in `chunk_kda`.
        """
        x = hidden_states
        check_float("hidden_states", x)
        if x.dim() != 3 or x.shape[2] != self.hidden_size:
            raise ValueError(
                f"hidden_states has shape {tuple(x.shape)}; it must be [batch, tokens, {self.hidden_size}]"
            )
        if group is not None:
            if attention_mask is not None:
                raise ValueError("attention_mask and group are both given; pad at the end of a row, and pass no mask")
            pieces = pieces_for(group, x, cu_seqlens, cache is not None)
            real = packing.locate(pieces.cu_seqlens, x.shape[:2].numel()).only_real(packing.end_to_end(x))
            return self._mix(real.view(x.shape), None, None, x.shape[1], pieces)
        sequences = packing.count_sequences(cu_seqlens, "hidden_states", x)
        if cache is not None:
            if not isinstance(cache, KDACache):
                raise TypeError(f"cache is a {type(cache).__name__}; pass a fusewright.nn.KDACache")
            cache._check(sequences)
        if attention_mask is None or not sequences:
            # NaN in the padding would reach the projections' weight gradients, as zero times NaN.
            x = x if cu_seqlens is None else packing.locate(cu_seqlens, x.shape[1]).only_real(x)
            one_each = cu_seqlens is not None and x.shape[1] <= sequences
            return self._mix(x, cache, cu_seqlens, 1 if one_each else x.shape[1])
        if cu_seqlens is not None:
            raise ValueError("attention_mask and cu_seqlens are both given; pass only one of them")
        if not isinstance(attention_mask, Tensor):
            raise TypeError(f"attention_mask is a {type(attention_mask).__name__}; pass a torch.Tensor")
        batch, length, size = x.shape
        if attention_mask.dim() != 2 or attention_mask.shape[0] != batch or attention_mask.shape[1] < length:
            raise ValueError(f"attention_mask has shape {tuple(attention_mask.shape)}; it must be [{batch}, {length}]")
        # The real tokens move to the front, in order. Dropping the others would make the host wait for their count.
        real = attention_mask[:, attention_mask.shape[1] - length :] != 0
        order = torch.argsort((~real).flatten().int(), stable=True)
        packed = torch.where(real[..., None], x, 0).reshape(1, batch * length, size).index_select(1, order)
        y = self._mix(packed, cache, nn.functional.pad(real.sum(1).cumsum(0), (1, 0)), length)
        return torch.zeros_like(y).index_copy(1, order, y).reshape(x.shape)

    def _mix(
        self, x: Tensor, cache: KDACache | None, cu_seqlens: Tensor | None, length: int, pieces: Pieces | None = None
    ) -> Tensor:
        old, new = {} if cache is None else cache.states, {}
        shared: dict[str, Any] = {"output_final_state": cache is not None, "cu_seqlens": cu_seqlens}
        shared |= {} if pieces is None else {"group": pieces}
        heads = []
        for name, count in (("q", self.num_heads), ("k", self.num_heads), ("v", self.num_v_heads)):
            y = getattr(self, f"{name}_proj")(x)
            if self.use_short_conv:
                y, new[name] = getattr(self, f"{name}_conv1d")(y, initial_state=old.get(name), **shared)
            else:
                y = nn.functional.silu(y)
            heads.append(y.unflatten(2, (count, y.shape[2] // count)))

        decoding = self.mode == "fused_recurrent" or (not torch.is_grad_enabled() and length <= 64)
        rule: Any = fused_recurrent_kda if decoding and pieces is None else chunk_kda
        o, new["recurrent"] = rule(
            *heads,
            self.f_proj(x).unflatten(2, (self.num_v_heads, self.head_dim)),
            self.b_proj(x),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            initial_state=old.get("recurrent"),
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval,
            lower_bound=self.lower_bound,
            state_v_first=True,
            **shared,
        )
        y = self.o_proj(self.o_norm(o, self.g_proj(x).reshape(o.shape)).flatten(2))
        if cache is not None:
            cache._update(new)
        return y
