"""`narrow_linear`: validation, then dispatch. It serves quantised models' layers, and is not public."""

from typing import Any

import torch
from torch import Tensor

from fusewright.extensions.backends import extension_refusal
from fusewright.ops.common import check_device
from fusewright.ops.fp8.choice import device_lacks
from fusewright.ops.fp8.products import ALIGNMENT
from fusewright.ops.int8 import extensions
from fusewright.ops.int8.scales import NARROW_FLOATS, check_tensor
from fusewright.ops.narrow.reference import Before, NarrowOptions, width_of
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import Backend, Op
from fusewright.runtime.inference import inference_only
from fusewright.runtime.triton_support import opaque_refusal, triton_refusal

MOST_STREAMED = 96
"""Tokens. For more, a 4-bit weight is expanded once, and FP8 goes to cuBLAS."""
_MOST_NATIVE_FP8 = 16
"""With more tokens, Triton's larger tiles are faster."""
_extension_refusal = extension_refusal(extensions.CUDA, "native")


def _triton_refusal(options: NarrowOptions, x: Tensor, weight: Tensor, *others: Any) -> str | None:
    if weight.dtype is torch.uint8:
        if weight.shape[0] % ALIGNMENT or weight.shape[1] % ALIGNMENT:
            return f"FP8 products take widths that are multiples of {ALIGNMENT}"
        if x.is_cuda and (reason := device_lacks(x.device)):
            return reason
    return triton_refusal(x, *others) or opaque_refusal(weight)


def _has_native(options: NarrowOptions, x: Tensor, weight: Tensor, scales: Tensor, *others: Any) -> bool:
    width, is_fp8 = x.shape[-1], weight.dtype is torch.uint8
    fits = not width % ALIGNMENT if is_fp8 else weight.dtype is torch.int32 and width == 128 * scales.shape[1]
    is_few = x.numel() <= (_MOST_NATIVE_FP8 if is_fp8 else MOST_STREAMED) * width
    return fits and is_few and x.is_cuda and x.element_size() == 2


def _native_refusal(*args: Any) -> str | None:
    if not _has_native(*args):
        return (
            f"it takes 16-bit tokens on a GPU: up to {MOST_STREAMED} with 4-bit weights in groups of 128, "
            f"or {_MOST_NATIVE_FP8} with FP8 weights whose width is a multiple of {ALIGNMENT}"
        )
    return _extension_refusal(args[1])


LINEAR = Op(
    "narrow_linear",
    Backend("native", 30, "fusewright.ops.narrow.native:linear", _native_refusal, _has_native),
    Backend("triton", 20, "fusewright.ops.narrow.kernels:linear", _triton_refusal),
    Backend("torch", 0, "fusewright.ops.narrow.reference:linear"),
)


def _allocate(options: NarrowOptions, x: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=options.dtype)]


_linear = inference_only(LINEAR, inputs=5, options=NarrowOptions, allocate=_allocate)


def narrow_linear(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None, before: Before | None = None
) -> Tensor:
    """`x @ weight.T + bias` for a 4-bit or FP8 weight, as reference.py has them. FP8 rounds x's rows too."""
    check_tensor("x", x, NARROW_FLOATS)
    check_device("weight", weight, "x", x)
    if x.shape[-1] != width_of(weight):
        raise ValueError(f"x has shape {tuple(x.shape)}, but the layer takes {width_of(weight)} features")
    dtype = autocast_dtype(x) or x.dtype
    kind, other, eps, offset = before or Before("", None)
    options = NarrowOptions(dtype, kind, eps, offset)
    return _linear(options, x.to(dtype), weight.contiguous(), scales.contiguous(), bias, other)[0]
