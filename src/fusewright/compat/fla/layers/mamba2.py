"""FLA's Mamba-2 layer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusewright as fw
from fusewright.compat.fla.layers._state_space import Mixed, States, StateSpace, step_bias, undecayed

__all__ = ["Mamba2"]


def mamba_chunk_scan_combined(*args: Any, **options: Any) -> Any:
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    return mamba2_chunk_scan(*args, **options)


class _GatedNorm(nn.Module):
    """Over each of the groups of channels."""

    def __init__(self, width: int, groups: int, eps: float, before_gate: bool) -> None:
        super().__init__()
        self.groups, self.eps, self.norm_before_gate = groups, eps, before_gate
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        x = x if self.norm_before_gate else fw.swiglu(gate, x)
        x = fw.rms_norm(x.unflatten(-1, (self.groups, -1)), None, eps=self.eps).flatten(-2) * self.weight.to(x.dtype)
        return fw.swiglu(gate, x) if self.norm_before_gate else x


class Mamba2(StateSpace):
    """Its scan is fast only with mamba-ssm installed, as in FLA. It takes only SiLU, and ignores `backend`.

    Neighbouring heads share a group, as in FLA's kernels and its decoding. FLA's prefill in plain PyTorch differs.
    """

    def __init__(
        self,
        num_heads: int | None = None,
        head_dim: int = 64,
        hidden_size: int = 2048,
        state_size: int = 128,
        expand: int = 2,
        n_groups: int = 1,
        conv_kernel: int = 4,
        conv_init: float | None = None,
        use_conv_bias: bool = True,
        hidden_act: str = "silu",
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        use_bias: bool = False,
        norm_eps: float = 1e-5,
        chunk_size: int = 256,
        layer_idx: int | None = None,
        backend: str = "cuda",
    ) -> None:
        width = int(expand * hidden_size)
        heads, channels = num_heads or width // head_dim, width + 2 * n_groups * state_size
        if heads * head_dim != width or heads % n_groups:
            raise ValueError(
                f"expand * hidden_size is {width}, with {heads} heads of {head_dim} in {n_groups} groups; "
                "the heads must fill it, and the groups divide them"
            )
        super().__init__(channels, conv_kernel, use_conv_bias, hidden_act, layer_idx)
        self.hidden_size, self.intermediate_size, self.conv_dim = hidden_size, width, channels
        self.num_heads, self.head_dim, self.n_groups, self.ssm_state_size = heads, head_dim, n_groups, state_size
        self.rmsnorm, self.dt_limit, self.chunk_size = rmsnorm, dt_limit, chunk_size
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        self.in_proj = nn.Linear(hidden_size, width + channels + heads, use_bias)
        self.dt_bias = undecayed(step_bias(heads, dt_min, dt_max, dt_init_floor))
        self.A_log = undecayed(torch.empty(heads).uniform_(*A_init_range).log())
        self.norm: Any = _GatedNorm(width, n_groups, norm_eps, norm_before_gate) if rmsnorm else None
        self.D = undecayed(torch.ones(width if D_has_hdim else heads))
        self.out_proj = nn.Linear(width, hidden_size, use_bias)

    def cuda_kernels_forward(
        self, hidden_states: Tensor, last_state: States = None, use_cache: bool | None = False,
        attention_mask: Tensor | None = None,
    ) -> Mixed:  # fmt: skip
        """On any device."""
        width, heads, groups = self.intermediate_size, self.num_heads, self.n_groups
        gate, x, steps = self.in_proj(hidden_states).split([width, self.conv_dim, heads], -1)
        x, conv_state = self.convolved(x, last_state, use_cache, attention_mask)
        b, c = x[..., width:].unflatten(-1, (2, groups, -1)).unbind(2)
        x, rates = x[..., :width].unflatten(-1, (heads, -1)), -self.A_log.float().exp()
        steps = F.softplus(steps.float() + self.dt_bias).clamp(*self.dt_limit)
        if last_state:
            b, c = (one[:, 0, :, None].repeat_interleave(heads // groups, 1) for one in (b, c))
            kept = last_state["recurrent_state"] * (steps * rates).exp().mT[..., None]
            state = kept + (steps.mT * x[:, 0])[..., None] * b
            y = (state * c).sum(-1)[:, None]
        else:
            y, state = mamba_chunk_scan_combined(x, steps, rates, b, c, self.chunk_size, return_final_states=True)
        y = (y + x * self.D.view(heads, -1)).flatten(2).to(gate.dtype)
        y = self.norm(y, gate) if self.rmsnorm else fw.swiglu(gate, y)
        return self.out_proj(y.to(gate.dtype)), conv_state, state

    torch_forward = cuda_kernels_forward
