"""The short causal convolution. `backend`, `cu_seqlens_cpu` and `chunk_indices` only tune FLA, and have no effect."""

from typing import Any

import torch
from torch import Tensor, nn

import fusewright as fw
from fusewright.compat.fla.ops.cp import FLACPContext
from fusewright.nn.norm import Device
from fusewright.ops.common import check_choice

__all__ = ["ShortConvolution", "causal_conv1d", "causal_conv1d_update"]


def causal_conv1d(
    x: Tensor,
    weight: Any = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: Any = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: FLACPContext | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """`fusewright.causal_conv1d`, with `residual` added after the activation."""
    if cu_seqlens is None and kwargs.get("seq_idx") is not None:
        raise NotImplementedError("seq_idx is given, but only cu_seqlens keeps documents apart; pass that")
    if unknown := sorted(set(kwargs) - {"seq_idx"}):
        raise TypeError(f"causal_conv1d() got an unexpected keyword argument {unknown[0]!r}")
    y, state = fw.causal_conv1d(
        x, weight, bias, activation=activation, initial_state=initial_state,
        output_final_state=bool(output_final_state), cu_seqlens=cu_seqlens, group=cp_context,
    )  # fmt: skip
    return y if residual is None else (y + residual).to(y.dtype), state


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Any = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes one token of each sequence, and moves `cache` on in place."""
    token, added = (None if one is None else one.reshape(len(cache), 1, -1) for one in (x, residual))
    y, state = causal_conv1d(token, weight, bias, added, cache, True, activation)  # type: ignore[arg-type]
    return y.view(x.shape), cache.copy_(state)


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` as a module, on `[B, T, hidden_size]`. Its cache is `[N, hidden_size, kernel_size]`."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        check_choice("activation", activation, (None, "silu", "swish"))
        if unknown := sorted(set(kwargs) - {"use_fast_conv1d"}):
            raise TypeError(f"ShortConvolution() got an unexpected keyword argument {unknown[0]!r}")
        shape: dict[str, Any] = {"padding": kernel_size - 1, "groups": hidden_size, "bias": bias}
        super().__init__(hidden_size, hidden_size, kernel_size, **shape, device=device, dtype=dtype)
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    @property
    def state_size(self) -> int:
        return self.weight.numel()

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Any]:
        """`mask`, `[B, T]`, zeroes padding in a copy of x. Decoding under `no_grad` is `step`, as in FLA."""
        if mask is not None and cu_seqlens is not None:
            raise ValueError("mask and cu_seqlens are both given; pass only one of them")
        x = x if mask is None else x * mask[..., None].to(x.dtype)
        decoding = cache is not None and not torch.is_grad_enabled() and x.shape[:2].numel() == cache.shape[0]
        y, state = causal_conv1d(
            x, self.weight, self.bias, residual, cache, output_final_state or decoding, self.activation,
            cu_seqlens=cu_seqlens, **kwargs,
        )  # fmt: skip
        if decoding and cache is not None:
            state = cache.copy_(state)
        return y, state if output_final_state else None

    @torch.no_grad()
    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Takes one token of each sequence, and moves `cache` on in place."""
        return ShortConvolution.forward(self, x, residual, None, cache, output_final_state, cu_seqlens)
