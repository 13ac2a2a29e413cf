"""`attention_residual`: validation, then dispatch."""

import torch
from torch import Tensor

from fusewright.ops.common import check_companion, check_float
from fusewright.ops.residual.reference import ResidualOptions
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import triton_refusal

_MAX_WIDTH = 8192


def _triton_refusal(options: ResidualOptions, sources: Tensor, *others: Tensor | None) -> str | None:
    if sources.shape[-1] > _MAX_WIDTH:
        return f"it keeps a token in registers, and takes widths up to {_MAX_WIDTH}"
    return triton_refusal(sources, *others)


ATTENTION_RESIDUAL = Op(
    "attention_residual",
    Backend("triton", 20, "fusewright.ops.residual.kernels:attention_residual", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.residual.reference:attention_residual"),
)


def attention_residual(
    sources: Tensor,
    query: Tensor,
    *,
    partial: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """`Σ softmax(query · rms_norm(s)) * s` over each token's sources s, in their dtype.

    The kernel reads each source once, and takes widths up to 8192. Above 4096 it keeps one more tensor of the
    result's size, which spares the backward pass a second visit to the sources. That pass corrects for the tensor's
    rounding to first order: in bfloat16, with sources only 2% apart, about 1% of error is left in the query's
    gradient (simulated in float64).

    Args:
        sources: `[count, ..., width]`, such as the embedding and each finished block's summed outputs.
        query: `[width]`. If the sources' norm has a weight, multiply the query by it.
        partial: `[..., width]`, one more source, which need not be stacked with the others.
        norm_weight: `[width]`. With it, the result goes through `rms_norm` in the same pass.
    """
    check_float("sources", sources, 2)
    if not sources.shape[0]:
        raise ValueError(f"sources has shape {tuple(sources.shape)}; it must hold at least one source")
    check_float("query", query)
    check_companion("query", query, sources.shape[-1:], "sources", sources)
    check_companion("partial", partial, sources.shape[1:], "sources", sources)
    check_companion("norm_weight", norm_weight, sources.shape[-1:], "sources", sources)
    if partial is not None and partial.dtype is not sources.dtype:
        raise TypeError(f"partial is {partial.dtype} but sources is {sources.dtype}; cast them to one dtype")
    if not eps >= 0:
        raise ValueError(f"eps is {eps}; it must be zero or positive")
    args = (ResidualOptions(float(eps), torch.is_grad_enabled()), sources, partial, query, norm_weight)
    public = (sources, query, partial, norm_weight, eps)
    if ATTENTION_RESIDUAL.registered and (result := ATTENTION_RESIDUAL.offer(public, *args)) is not None:
        return result
    return ATTENTION_RESIDUAL(*args)[0]


def read_and_pass_on(
    sources: Tensor, query: Tensor, partial: Tensor | None, norm_weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`attention_residual`, then the sources and the partial sum for the next reader. It is not public.

    Chained like this, readers add up the sources' gradients inside their kernels, in three passes instead of five.
    """
    if ATTENTION_RESIDUAL.registered or torch.compiler.is_compiling():  # a custom op cannot return its inputs
        return attention_residual(sources, query, partial=partial, norm_weight=norm_weight, eps=eps), sources, partial
    options = ResidualOptions(eps, torch.is_grad_enabled(), returns_inputs=True)
    y, sources, *rest = ATTENTION_RESIDUAL(options, sources, partial, query, norm_weight)
    return y, sources, rest[0] if rest else None
