"""What the two Mamba layers share. Their convolution is fusewright's, and their scan is transformers'.

Axolotl subclasses them without their constructors, over the attributes of transformers' mixers. It calls
`cuda_kernels_forward` with the scan's global replaced. So those attributes and that global keep their names.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.compat.fla.layers._cache import kept_states
from fusewright.ops.common import check_choice

States = dict[str, Any] | None
Mixed = tuple[Tensor, Tensor | None, Tensor]
"""The output, the convolution's state and the recurrence's."""


def step_bias(count: int, low: float, high: float, floor: float) -> Tensor:
    """Its softplus is log-uniform."""
    return torch.empty(count).uniform_(math.log(low), math.log(high)).exp().clamp(min=floor).expm1().log()


def undecayed(values: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(values)
    parameter._no_weight_decay = True  # type: ignore[attr-defined]  # FLA's trainers group by this mark
    return parameter


class StateSpace(nn.Module):
    def __init__(self, channels: int, taps: int, bias: bool, activation: str, layer_idx: int | None) -> None:
        super().__init__()
        check_choice("hidden_act", activation, ("silu", "swish"))
        self.activation: Any = activation
        self.conv_kernel_size, self.layer_idx = taps, layer_idx
        self.conv1d = nn.Conv1d(channels, channels, taps, padding=taps - 1, groups=channels, bias=bias)

    def convolved(self, x: Tensor, last_state: States, use_cache: Any, mask: Tensor | None) -> tuple[Tensor, Any]:
        """Padding is zero on both sides of the convolution, and so adds nothing to either state."""
        if last_state and x.shape[1] != 1:
            raise ValueError(f"hidden_states has {x.shape[1]} tokens; after a cached state, pass one at a time")
        real = None if mask is None or last_state else mask[..., None].to(x.dtype)
        y, state = fw.causal_conv1d(
            x if real is None else x * real, self.conv1d.weight, self.conv1d.bias, activation=self.activation,
            initial_state=last_state["conv_state"] if last_state else None,
            output_final_state=bool(use_cache or last_state),
        )  # fmt: skip
        return y if real is None else y * real, state

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Any]:
        """Returns `(output, None, past_key_values)`. The further keywords are meant for a model's other layers."""
        if kwargs.get("cu_seqlens") is not None:
            raise NotImplementedError("cu_seqlens is given, but this scan cannot keep documents apart; give each a row")
        if not hidden_states.shape[1]:
            return hidden_states, None, past_key_values
        last_state = None if past_key_values is None else kept_states(past_key_values, self.layer_idx)
        mix: Any = self.cuda_kernels_forward
        output, conv_state, state = mix(hidden_states, last_state, use_cache, attention_mask)
        if use_cache and past_key_values is not None:
            past_key_values.update(
                recurrent_state=state, conv_state=conv_state, layer_idx=self.layer_idx, offset=hidden_states.shape[1]
            )
        return output, None, past_key_values
