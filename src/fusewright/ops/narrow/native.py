"""The native backend, which the int8 extension holds."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.int8 import extensions
from fusewright.ops.narrow.reference import NarrowOptions, input_of

_KINDS, _WIDEST = ("", "rms_norm", "swiglu"), 40960
"""One token is held in shared memory."""


@cache
def launch_for(tokens: int, outputs: int) -> tuple[int, int, int]:
    """As the streaming fields of `int8.tiles.Native`. Measured on Hopper."""
    is_wide = outputs > 4096
    return (1 if tokens <= 8 and outputs <= 8192 else 2), 4 if is_wide else 8, 512 * (outputs <= 8192)


def linear(options: NarrowOptions, x: Tensor, weight: Tensor, scales: Tensor, bias: Any, other: Any) -> list[Tensor]:
    tokens, run = x.numel() // x.shape[-1], extensions.CUDA.load().int4_linear.default
    rest = _dense(weight), scales.to(x.dtype), bias, *launch_for(tokens, weight.shape[0])
    is_staged = tokens == 1 and x.shape[-1] <= _WIDEST
    if is_staged and other is not None and other.dtype is x.dtype:
        return [run(_dense(x), *rest, _KINDS.index(options.before), _dense(other), options.eps, options.offset)]
    return [run(_dense(input_of(options, x, other)), *rest, 0 if is_staged else -1)]


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and not x.data_ptr() % 16 else x.clone(memory_format=torch.contiguous_format)
