"""`causal_conv1d`'s names, where Axolotl and LLaMA-Factory look for them."""

from functools import partial

from torch import Tensor

from fusewright.compat.fla._backward import gradients
from fusewright.compat.fla.modules.causal_conv1d import ShortConvolution, causal_conv1d, causal_conv1d_update

__all__ = ["ShortConvolution", "causal_conv1d", "causal_conv1d_bwd", "causal_conv1d_fwd", "causal_conv1d_update"]


def causal_conv1d_fwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, initial_state: Tensor | None = None,
    output_final_state: bool = False, activation: str | None = None, cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None, chunk_indices: Tensor | None = None, chunk_size: int = 64,
    layout_fallback: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    y, state = causal_conv1d(x, weight, bias, residual, initial_state, output_final_state, activation, None, cu_seqlens)
    return y.contiguous(), state


def causal_conv1d_bwd(
    x: Tensor, dy: Tensor, dht: Tensor | None, weight: Tensor | None = None, bias: Tensor | None = None,
    residual: Tensor | None = None, initial_state: Tensor | None = None, activation: str | None = None,
    cu_seqlens: Tensor | None = None, cu_seqlens_cpu: Tensor | None = None, chunk_indices: Tensor | None = None,
    chunk_size: int = 64, layout_fallback: bool = False,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """The gradients of x, the weight, the bias, the residual and the initial state."""
    options = {"output_final_state": dht is not None, "activation": activation, "cu_seqlens": cu_seqlens}
    function = partial(causal_conv1d, **options)  # type: ignore[arg-type]
    return tuple(gradients(function, (x, weight, bias, residual, initial_state), (dy, dht)))
