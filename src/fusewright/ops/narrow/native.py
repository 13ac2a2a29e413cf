"""The native backend, which the int8 extension holds."""

from functools import cache

import torch
from torch import Tensor

from fusewright.ops.int8 import extensions
from fusewright.ops.narrow.reference import NarrowOptions


@cache
def launch_for(tokens: int, outputs: int) -> tuple[int, int, int]:
    """As the streaming fields of `int8.tiles.Native`. Measured on Hopper."""
    is_wide = outputs > 4096
    return (1 if tokens <= 8 and outputs <= 8192 else 2), 4 if is_wide else 8, 512 * (outputs <= 8192)


def linear(options: NarrowOptions, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> list[Tensor]:
    launch = launch_for(x.numel() // x.shape[-1], weight.shape[0])
    run = extensions.CUDA.load().int4_linear.default
    return [run(_dense(x), _dense(weight), scales.to(x.dtype), bias, *launch)]


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and not x.data_ptr() % 16 else x.clone(memory_format=torch.contiguous_format)
