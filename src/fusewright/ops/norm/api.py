"""The public norms: validation, then dispatch."""

from typing import Literal

import torch
from torch import Tensor

from fusewright.ops.common import FLOATS, check_choice, check_companion, check_float
from fusewright.ops.norm.reference import NormOptions
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import triton_refusal

Cast = Literal["last", "before_weight"]


def _triton_refusal(options: NormOptions, x: Tensor, *others: Tensor | None) -> str | None:
    if options.out_dtype is torch.float64:
        return "it has no float64 output"
    return triton_refusal(x, *others)


def _op(name: str) -> Op:
    return Op(
        name,
        Backend("triton", 20, "fusewright.ops.norm.launchers:norm", _triton_refusal),
        Backend("torch", 0, "fusewright.ops.norm.reference:norm"),
    )


RMS_NORM, ADD_RMS_NORM, LAYER_NORM = _op("rms_norm"), _op("add_rms_norm"), _op("layer_norm")


def check_norm(x: Tensor, weight: Tensor | None, eps: float, out_dtype: torch.dtype | None = None) -> None:
    check_float("x", x)
    check_companion("weight", weight, (x.shape[-1],), "x", x)
    if not eps >= 0:
        raise ValueError(f"eps is {eps}; it must be zero or positive")
    if out_dtype is not None:
        check_choice("out_dtype", out_dtype, FLOATS)


def check_offset(weight: Tensor | None, offset: float) -> None:
    if weight is None and offset:
        raise ValueError(f"offset is {offset} but there is no weight to add it to; pass a weight, or offset=0")


def _rms_dtype(dtype: torch.dtype, weight: Tensor | None, offset: float, cast: str) -> torch.dtype:
    check_choice("cast", cast, ("last", "before_weight"))
    check_offset(weight, offset)
    if weight is not None and cast == "before_weight" and weight.dtype is not dtype:
        return torch.promote_types(dtype, weight.dtype)
    return dtype


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    cast: Cast = "last",
    gate: Tensor | None = None,
    gate_activation: Literal["silu", "sigmoid"] = "silu",
    gate_position: Literal["after", "before"] = "after",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)` over the last dimension.

    Autocast does not change the result's dtype. Rows of any width work; above 8192 elements the kernels' backward
    pass reads them twice, and above 16384 the forward pass does too.

    Args:
        x: `[..., width]`.
        weight: `[width]`, or None for no scaling.
        offset: added to the weight in float32. Gemma uses 1.
        cast: "last" rounds once, to x's dtype. "before_weight" also rounds the normalised value to x's dtype before
            the weight multiplies it, as Llama does; the result then has the wider of x's and the weight's dtypes.
        gate: shaped like x. `gate_activation(gate)` multiplies the result, or x if `gate_position` is "before".
        out_dtype: overrides the result's dtype.
    """
    check_norm(x, weight, eps, out_dtype)
    dtype = _rms_dtype(x.dtype, weight, offset, cast)
    check_companion("gate", gate, x.shape, "x", x)
    check_choice("gate_activation", gate_activation, ("silu", "sigmoid"))
    check_choice("gate_position", gate_position, ("after", "before"))
    early, before = cast == "before_weight", gate_position == "before"
    options = NormOptions(float(eps), out_dtype or dtype, False, float(offset), early, gate_activation, before)
    public = (x, weight, eps, offset, cast, gate, gate_activation, gate_position, out_dtype)
    if RMS_NORM.registered and (result := RMS_NORM.offer(public, options, x, None, gate, weight, None)) is not None:
        return result
    return RMS_NORM(options, x, None, gate, weight, None)[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    cast: Cast = "last",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `(rms_norm(x + residual, weight, ...), x + residual)` in one pass.

    The options are `rms_norm`'s, without the gate.
    """
    check_norm(x, weight, eps, out_dtype)
    check_float("residual", residual)
    check_companion("residual", residual, x.shape, "x", x)
    dtype = _rms_dtype(torch.promote_types(x.dtype, residual.dtype), weight, offset, cast)
    options = NormOptions(float(eps), out_dtype or dtype, False, float(offset), cast == "before_weight")
    public = (x, residual, weight, eps, offset, cast, out_dtype)
    args = (options, x, residual, None, weight, None)
    if ADD_RMS_NORM.registered and (result := ADD_RMS_NORM.offer(public, *args)) is not None:
        return result
    normed, total = ADD_RMS_NORM(*args)
    return normed, total


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last dimension, with the biased variance.

    The result has x's dtype, under autocast too, unless `out_dtype` says otherwise.
    """
    check_norm(x, weight, eps, out_dtype)
    check_companion("bias", bias, (x.shape[-1],), "x", x)
    options = NormOptions(float(eps), out_dtype or x.dtype, True)
    public = (x, weight, bias, eps, out_dtype)
    if LAYER_NORM.registered and (result := LAYER_NORM.offer(public, options, x, None, None, weight, bias)) is not None:
        return result
    return LAYER_NORM(options, x, None, None, weight, bias)[0]
