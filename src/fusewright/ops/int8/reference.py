"""The int8 ops in plain PyTorch: their definition, and the backend of last resort."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.reference import GluOptions, glu
from fusewright.ops.common import without_autocast
from fusewright.ops.norm.reference import NormOptions, norm
from fusewright.ops.rope import reference as rotary

LEAST_ABSMAX = 1e-5
MAX_INT32_DEPTH = 2**17 - 1
"""The most products of two int8 values whose sum always fits int32."""
_MAX_FLOAT_DEPTH = 2**10
"""The most whose partial sums are all exact in float32."""


class LinearOptions(NamedTuple):
    out_dtype: torch.dtype
    silu: bool
    per_tensor: bool


class RowOptions(NamedTuple):
    kind: str
    """What is quantised: "plain", "rms_norm", "layer_norm" or "swiglu"."""
    eps: float = 0.0
    offset: float = 0.0
    per_tensor: bool = False


class RopeOptions(NamedTuple):
    interleaved: bool
    half_tables: bool


class TernaryOptions(NamedTuple):
    depth: int


def _scale_of(absmax: Tensor) -> Tensor:
    # On a GPU, dividing by a Python number multiplies by its reciprocal, which rounds differently.
    return absmax.float().clamp(min=LEAST_ABSMAX) / absmax.new_full((), 127, dtype=torch.float32)


def row_scales(x: Tensor) -> Tensor:
    return _scale_of(x.abs().amax(-1) if x.shape[-1] else x.new_zeros(x.shape[:-1])).reshape(-1)


def tensor_scale(x: Tensor) -> Tensor:
    return _scale_of(torch.stack(torch.aminmax(x)).abs().amax() if x.numel() else x.new_zeros(())).reshape(1)


def quantize(x: Tensor, scale: Tensor) -> Tensor:
    scale = scale.reshape(()) if scale.shape[0] == 1 else scale.reshape(*x.shape[:-1], 1)
    return (x.float() / scale.float()).round().clamp(-128, 127).nan_to_num().to(torch.int8)


def exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` of int8 matrices. PyTorch's own int8 product is slow or absent off NVIDIA GPUs."""
    (m, k), n = x.shape, weight.shape[0]
    if x.is_cuda and not torch.version.hip and m > 16 and 0 < k <= MAX_INT32_DEPTH and n and k % 16 == n % 16 == 0:
        x, weight = x.contiguous(), weight.contiguous()
        if x.storage_offset() % 16 == weight.storage_offset() % 16 == 0:
            return torch._int_mm(x, weight.T)
    sums = x.new_zeros((m, n), dtype=torch.int32 if k <= MAX_INT32_DEPTH else torch.int64)
    with without_autocast(x):
        for start in range(0, k, _MAX_FLOAT_DEPTH):
            part = slice(start, start + _MAX_FLOAT_DEPTH)
            sums = sums + (x[:, part].float() @ weight[:, part].float().T).to(sums.dtype)
    return sums


def linear(
    options: LinearOptions,
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_scale: Tensor | None,
) -> list[Tensor]:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if x_scale is None:
        x_scale = tensor_scale(rows) if options.per_tensor else row_scales(rows)
    rows = rows if rows.dtype is torch.int8 else quantize(rows, x_scale)
    y = exact_product(rows, weight).float() * x_scale.float()[:, None] * weight_scale.float()
    y = y if bias is None else y + bias.float()
    y = F.silu(y) if options.silu else y
    y = y.to(options.out_dtype) if out_scale is None else quantize(y, out_scale)
    return [y.reshape(*x.shape[:-1], weight.shape[0])]


def rows(
    options: RowOptions, x: Tensor, up: Tensor | None, weight: Tensor | None, bias: Tensor | None, scale: Tensor | None
) -> list[Tensor]:
    """Returns `[values]`, and after them the scale unless it is given."""
    if options.kind == "swiglu":
        x = glu(GluOptions("silu"), x.float(), None if up is None else up.float())
    elif options.kind != "plain":
        scaling = NormOptions(options.eps, torch.float32, options.kind == "layer_norm", options.offset)
        (x,) = norm(scaling, x, None, None, weight, bias)
    if scale is not None:
        return [quantize(x, scale)]
    scale = tensor_scale(x) if options.per_tensor else row_scales(x)
    return [quantize(x, scale), scale]


def rope(options: RopeOptions, x: Tensor, cos: Tensor, sin: Tensor, x_scale: Tensor, out_scale: Tensor) -> list[Tensor]:
    turning = rotary.RopeOptions(*options, torch.float32, torch.float32)
    (y,) = rotary.rope(turning, x.float() * x_scale.float(), None, cos.float(), sin.float())
    return [quantize(y, out_scale)]


def unpack(packed: Tensor) -> Tensor:
    return torch.cat([(packed >> shift) & 3 for shift in (0, 2, 4, 6)]).to(torch.int8) - 1


def ternary_matmul(options: TernaryOptions, x: Tensor, packed: Tensor) -> list[Tensor]:
    sums = exact_product(x.reshape(math.prod(x.shape[:-1]), options.depth), unpack(packed)[: options.depth].T)
    return [sums.int().reshape(*x.shape[:-1], packed.shape[1])]
