"""FLA's Mamba layer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.compat.fla.layers._state_space import Mixed, States, StateSpace, step_bias, undecayed
from fusewright.ops.common import check_choice

__all__ = ["Mamba"]


def selective_scan_fn(*args: Any, **options: Any) -> Any:
    from transformers.models.mamba.modeling_mamba import mamba_selective_scan

    return mamba_selective_scan(*args, **options)


class Mamba(StateSpace):
    """Its scan is fast only with mamba-ssm installed, as in FLA. It takes only SiLU, and ignores `backend`."""

    def __init__(
        self,
        hidden_size: int = 2048,
        state_size: int = 16,
        conv_kernel: int = 4,
        use_conv_bias: bool = True,
        intermediate_size: int = 2048,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        use_bias: bool = False,
        hidden_act: str = "silu",
        layer_idx: int | None = None,
        backend: str = "cuda",
    ) -> None:
        super().__init__(intermediate_size, conv_kernel, use_conv_bias, hidden_act, layer_idx)
        check_choice("dt_init", dt_init, ("random", "constant"))
        self.hidden_size, self.intermediate_size, self.ssm_state_size = hidden_size, intermediate_size, state_size
        self.dt_rank = math.ceil(hidden_size / 16) if dt_rank == "auto" else int(dt_rank)
        self.in_proj = nn.Linear(hidden_size, 2 * intermediate_size, use_bias)
        self.x_proj = nn.Linear(intermediate_size, self.dt_rank + 2 * state_size, False)
        self.dt_proj = nn.Linear(self.dt_rank, intermediate_size)
        bound = dt_scale / math.sqrt(self.dt_rank)
        nn.init.uniform_(self.dt_proj.weight, bound if dt_init == "constant" else -bound, bound)
        self.dt_proj.bias = nn.Parameter(step_bias(intermediate_size, dt_min, dt_max, dt_init_floor))
        self.dt_proj.bias._no_reinit = True  # type: ignore[attr-defined]  # FLA's models leave such a bias alone
        self.A_log = undecayed(torch.arange(1.0, state_size + 1).log().repeat(intermediate_size, 1))
        self.D = undecayed(torch.ones(intermediate_size))
        self.out_proj = nn.Linear(intermediate_size, hidden_size, use_bias)

    def cuda_kernels_forward(
        self, hidden_states: Tensor, last_state: States = None, use_cache: bool | None = False,
        attention_mask: Tensor | None = None,
    ) -> Mixed:  # fmt: skip
        """On any device."""
        x, gate = self.in_proj(hidden_states).chunk(2, -1)
        x, conv_state = self.convolved(x, last_state, use_cache, attention_mask)
        low, b, c = self.x_proj(x).split([self.dt_rank, self.ssm_state_size, self.ssm_state_size], -1)
        steps, rates = self.dt_proj(low), -self.A_log.float().exp()
        if last_state:
            steps = F.softplus(steps.float()).mT
            state = last_state["recurrent_state"] * (steps * rates).exp() + steps * x.mT * b
            y = (((state * c).sum(-1)[:, None] + x * self.D) * F.silu(gate)).mT
        else:
            y, state = selective_scan_fn(
                x.mT, steps.mT, rates, b.mT, c.mT, self.D.float(), gate.mT, delta_softplus=True, return_last_state=True
            )
        return self.out_proj(y.mT.to(x.dtype)), conv_state, state

    slow_forward = cuda_kernels_forward
