"""The Kimi Delta Attention layer, with FLA's call, result and cache."""

from typing import Any, Literal

from torch import Tensor, nn

import fusewright as fw
from fusewright.compat.fla.layers._cache import kept_states

__all__ = ["KimiDeltaAttention"]


class _CallersStates(fw.nn.KDACache):
    """States that belong to the caller's cache, which decides whether to take the new ones."""

    def _update(self, states: dict[str, Tensor]) -> None:
        self.states = states


class KimiDeltaAttention(fw.nn.KimiDeltaAttention):
    """`fusewright.nn.KimiDeltaAttention`, which also gets the constructor's further keywords."""

    def __init__(
        self,
        hidden_size: int = 2048,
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
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            hidden_size, expand_v=expand_v, head_dim=head_dim, num_heads=num_heads, num_v_heads=num_v_heads, mode=mode,
            use_short_conv=use_short_conv, allow_neg_eigval=allow_neg_eigval, safe_gate=safe_gate,
            lower_bound=lower_bound, conv_size=conv_size, conv_bias=conv_bias, layer_idx=layer_idx, norm_eps=norm_eps,
            **kwargs,
        )  # fmt: skip
        self.expand_v, self.conv_size, self.conv_bias = expand_v, conv_size, conv_bias
        self.head_k_dim, self.head_v_dim = head_dim, round(head_dim * expand_v)
        self.key_dim, self.value_dim = self.k_proj.out_features, self.v_proj.out_features
        self.gate_dim = self.dt_bias.numel()
        for parameter in (self.A_log, self.dt_bias):
            parameter._no_weight_decay = True  # type: ignore[attr-defined]  # FLA's trainers group by this mark

    def reset_parameters(self) -> None:
        """FLA's layer keeps PyTorch's initial weights. Its models replace them."""
        super().reset_parameters()
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv1d):
                module.reset_parameters()

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Any]:
        """Returns `(output, None, past_key_values)`.

        Args:
            past_key_values: FLA's `Cache`, or anything with its `len`, indexing and `update`. It takes the new states
                under `use_cache`.
            kwargs: `cu_seqlens`, which overrides the mask. The others are meant for a model's other layers.
        """
        cu_seqlens = kwargs.get("cu_seqlens")
        mask = attention_mask if cu_seqlens is None else None
        if past_key_values is None:
            return super().forward(hidden_states, mask, cu_seqlens=cu_seqlens), None, None
        cache = _CallersStates(self._cached_states(past_key_values))
        output = super().forward(
            hidden_states, mask, cache=cache if use_cache or cache.states else None, cu_seqlens=cu_seqlens
        )
        new = cache.states if use_cache else {}
        past_key_values.update(
            recurrent_state=new.get("recurrent"),
            conv_state=tuple(new[name] for name in "qkv") if "q" in new else None,
            layer_idx=self.layer_idx,
            offset=hidden_states.shape[1],
        )
        return output, None, past_key_values

    def _cached_states(self, past_key_values: Any) -> dict[str, Tensor]:
        kept = kept_states(past_key_values, self.layer_idx)
        states = dict(zip("qkv", kept.get("conv_state") or (), strict=False), recurrent=kept.get("recurrent_state"))
        return {name: state for name, state in states.items() if state is not None}
