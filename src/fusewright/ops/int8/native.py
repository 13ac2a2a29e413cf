"""`int8_linear`'s native backend: the calls into csrc/."""

import math
from functools import cache

import torch
from torch import Tensor

from fusewright.ops.int8 import extensions, tuning
from fusewright.ops.int8.reference import LinearOptions, tensor_scale
from fusewright.ops.int8.tiles import Native

PATHS = ("portable", "AVX2", "AVX-512 VNNI")


@cache
def highest_path() -> int:
    """The C++ code asks the CPU what it has. This adds PyTorch's view, so that ATEN_CPU_CAPABILITY limits both."""
    return {"AVX512": 2, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), 0)


def _adjacent(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def linear(
    options: LinearOptions,
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_scale: Tensor | None,
) -> list[Tensor]:
    (n, k), leading = weight.shape, x.shape[:-1]
    m = math.prod(leading)
    out = x.new_empty((*leading, n), dtype=options.out_dtype)
    if not (m and n):
        return [out]
    x, weight = _adjacent(x if x.dim() == 2 else x.reshape(m, k)), _adjacent(weight)
    if options.per_tensor:
        x_scale = tensor_scale(x)
    if not x.is_cuda:
        run = extensions.CPU.load().linear.default
        run(x, x_scale, weight, weight_scale, bias, out_scale, out, options.silu, highest_path())
        return [out]

    launch = tuning.plan(m, n, x.device).native
    if launch.cluster and not tuning.suits_hopper(x, weight):
        launch = Native()
    if launch.cluster:
        weight_scale, bias = weight_scale.float(), None if bias is None else bias.float()
    scratch = None if x.dtype is torch.int8 else weight.new_empty(m * (k + -k % 16 + 4))
    run = extensions.CUDA.load().linear.default
    run(x, x_scale, weight, weight_scale, bias, out_scale, out, options.silu, scratch, *launch)
    return [out]
