"""`fp8_linear`: validation, then dispatch."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common import check_companion, check_device, check_float, without_autocast
from fusewright.ops.fp8 import choice
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.triton_support import triton_refusal


def _triton_refusal(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> str | None:
    return choice.refusal(x, x.shape[:-1].numel(), *weight.shape) or triton_refusal(weight, bias)


def _has_kernels(x: Tensor, weight: Tensor, *others: Any) -> bool:
    return not choice.lacks(x.shape[:-1].numel(), *weight.shape)


FP8_LINEAR = Op(
    "fp8_linear",
    Backend("triton", 20, "fusewright.ops.fp8.linear:in_triton", _triton_refusal, _has_kernels),
    Backend("torch", 0, "fusewright.ops.fp8.linear:in_torch"),
)


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, keep_input: bool = False) -> Tensor:
    """`F.linear`, with the product and both of its gradients in FP8. It takes and gives floats, and follows autocast.

    On a GPU, a product that would not gain by FP8 is `F.linear` itself. A CPU emulates the rounding. Unlike
    a patched model, it rounds in evaluation too. There is no second derivative.

    A row of zeros gives zeros, and a gradient may be as small as 1e-30. An infinity or a NaN makes its token's results
    NaN, and the weight's whole gradient, so `GradScaler` sees it. In the weight, it makes every input gradient NaN. For
    the weight's gradient all tokens share one scale, so one with 2^-30 of the largest one's share is lost.

    Args:
        x: `[..., inputs]`.
        weight: `[outputs, inputs]`. Unless both are multiples of 16, this is `F.linear` on any device.
        bias: `[outputs]`. It is not rounded to FP8.
        keep_input: the backward pass reads x itself, and not a copy in FP8. Pass it where other code keeps x anyway.
    """
    check_float("x", x)
    check_float("weight", weight)
    check_device("weight", weight, "x", x)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; for x of shape {tuple(x.shape)} "
            f"it must be [outputs, {x.shape[-1]}]"
        )
    check_companion("bias", bias, weight.shape[:1], "weight", weight)
    dtype = None if x.dtype is torch.float64 else autocast_dtype(x)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if dtype is None and tensor is not None and tensor.dtype is not x.dtype:
            raise TypeError(f"{name} is {tensor.dtype} but x is {x.dtype}; cast one of them, or use autocast")
    args = x, weight, bias, dtype or x.dtype, bool(keep_input)
    if FP8_LINEAR.registered and (result := FP8_LINEAR.offer((x, weight, bias, keep_input), *args)) is not None:
        return result  # type: ignore[no-any-return]
    with without_autocast(x):
        return FP8_LINEAR(*args)  # type: ignore[no-any-return]
