"""The native backend, which the int8 extension holds."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.int8 import extensions
from fusewright.ops.narrow.reference import NarrowOptions, input_of

_KINDS = "", "rms_norm", "swiglu"


@cache
def launch_for(tokens: int, outputs: int) -> tuple[int, int, int]:
    """As the streaming fields of `int8.tiles.Native`. Measured on Hopper."""
    if tokens == 1:
        return (1, 8, 512) if outputs <= 8192 else (2, 4, 512)
    return (1 if tokens <= 8 and outputs <= 8192 else 2), 4 if outputs > 4096 else 8, 512 * (outputs <= 8192)


def linear(options: NarrowOptions, x: Tensor, weight: Tensor, scales: Tensor, bias: Any, other: Any) -> list[Tensor]:
    tokens, run = x.numel() // x.shape[-1], extensions.CUDA.load().int4_linear.default
    rest = _dense(weight), scales.to(x.dtype), bias, *launch_for(tokens, weight.shape[0])
    # The kernel divides by the norm last, and float16 could overflow before.
    is_safe = x.dtype is torch.bfloat16 or options.before == "swiglu"
    if tokens == 1 and other is not None and other.dtype is x.dtype and is_safe:
        return [run(_dense(x), *rest, _KINDS.index(options.before), _dense(other), options.eps, options.offset)]
    return [run(_dense(input_of(options, x, other)), *rest, 0 if tokens == 1 else -1)]


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and not x.data_ptr() % 16 else x.clone(memory_format=torch.contiguous_format)
