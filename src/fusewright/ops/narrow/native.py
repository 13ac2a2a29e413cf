"""The native backend, which the int8 extension holds."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.int8 import extensions
from fusewright.ops.narrow.reference import NarrowOptions, input_of

_KINDS = "", "rms_norm", "swiglu"


@cache
def launch_for(tokens: int, outputs: int, is_fp8: bool) -> tuple[int, int, int]:
    """As the streaming fields of `int8.tiles.Native`. Measured on Hopper."""
    if is_fp8:
        return (1 + (outputs > 4096), 8, 512) if outputs <= 8192 else (1 + (tokens > 1), 4, 512)
    if tokens == 1:
        return (1, 8, 512) if outputs <= 8192 else (2, 4, 512)
    return (1 if tokens <= 8 and outputs <= 8192 else 2), 4 if outputs > 4096 else 8, 512 * (outputs <= 8192)


def linear(options: NarrowOptions, x: Tensor, weight: Tensor, scales: Tensor, bias: Any, other: Any) -> list[Tensor]:
    tokens, is_fp8 = x.numel() // x.shape[-1], weight.dtype is torch.uint8
    run = extensions.CUDA.load().narrow_linear.default
    rest = _dense(weight), scales if is_fp8 else scales.to(x.dtype), bias, *launch_for(tokens, len(weight), is_fp8)
    # The 4-bit kernel divides by the norm last, and float16 could overflow before.
    takes_step = is_fp8 or (tokens == 1 and (x.dtype is torch.bfloat16 or options.before == "swiglu"))
    if takes_step and other is not None and other.dtype is x.dtype:
        return [run(_dense(x), *rest, _KINDS.index(options.before), _dense(other), options.eps, options.offset)]
    return [run(_dense(input_of(options, x, other)), *rest)]


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and not x.data_ptr() % 16 else x.clone(memory_format=torch.contiguous_format)
