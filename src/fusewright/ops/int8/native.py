"""The native backend: the calls into csrc/."""

from functools import cache

import torch
from torch import Tensor

from fusewright.ops.int8 import extensions, tuning
from fusewright.ops.int8.reference import LinearOptions, RowOptions, tensor_scale
from fusewright.ops.int8.tiles import Native

PATHS = ("portable", "AVX2", "AVX-512 VNNI")
_TYPES = {torch.int8: 0, torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}
_KINDS = {"plain": 0, "rms_norm": 1, "layer_norm": 2, "swiglu": 3}


@cache
def highest_path() -> int:
    """The C++ code asks the CPU what it has. This adds PyTorch's view, so that ATEN_CPU_CAPABILITY limits both."""
    return {"AVX512": 2, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), 0)


def _readable(rows: Tensor) -> Tensor:
    return rows if rows.is_contiguous() or (rows.dim() == 2 and rows.stride(1) == 1) else rows.contiguous()


def linear(
    options: LinearOptions,
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_scale: Tensor | None,
) -> list[Tensor]:
    out_dtype, silu, per_tensor = options
    x, weight, out_type = _readable(x), _readable(weight), _TYPES[out_dtype]
    if per_tensor:
        x_scale = tensor_scale(x)
    if x.is_cpu:
        run = extensions.CPU.load().linear.default
        return [run(x, x_scale, weight, weight_scale, bias, out_scale, out_type, silu, highest_path())]

    launch = tuning.plan(x.shape[:-1].numel(), weight.shape[0], x.device).native
    if launch.cluster and not tuning.suits_hopper(x, weight):
        launch = Native()
    if launch.cluster:
        weight_scale, bias = weight_scale.float(), None if bias is None else bias.float()
    run = extensions.CUDA.load().linear.default
    return [run(x, x_scale, weight, weight_scale, bias, out_scale, out_type, silu, *launch)]


def rows(
    options: RowOptions, x: Tensor, up: Tensor | None, weight: Tensor | None, bias: Tensor | None, scale: Tensor | None
) -> list[Tensor]:
    if options.kind == "swiglu" and up is None:
        x, up = x.tensor_split(2, -1)
    shape, values = (x.shape[:-1].numel(), x.shape[-1]), x.new_empty(x.shape, dtype=torch.int8)
    found = tensor_scale(x) if options.per_tensor else scale
    scales = x.new_empty(shape[0], dtype=torch.float32) if found is None else None
    x, up = _readable(x.reshape(shape)), None if up is None else _readable(up.reshape(shape))
    numbers = _KINDS[options.kind], options.eps, options.offset, highest_path()
    extensions.CPU.load().rows.default(x, up, weight, bias, found, values, scales, *numbers)
    return [values] if scale is not None else [values, scales if found is None else found]  # type: ignore[list-item]
