"""Shapes and options at which the int8 ops are tested and timed. Their rivals are the float ops that they replace."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.cases import BASELINES
from fusewright.ops.case import Case, Draw, Inference, Use, describe
from fusewright.ops.int8 import oracle
from fusewright.ops.int8.api import int8_linear, int8_ternary_matmul
from fusewright.ops.int8.producers import int8_layer_norm, int8_quantize, int8_rms_norm, int8_rope, int8_swiglu
from fusewright.ops.norm.cases import plain_layer_norm

Inputs = dict[str, Any]


def integers(draw: Draw, *shape: int, dtype: torch.dtype = torch.int8) -> Tensor:
    """Uniform over the whole range, -128 included."""
    low = torch.iinfo(dtype).min
    return torch.randint(low, low + 256, shape, device=draw.device, generator=draw.generator, dtype=dtype)


def random_scales(draw: Draw, *shape: int, around: float) -> Tensor:
    return draw.normal(*shape, std=0.3, dtype=torch.float32).exp() * around


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


def _int_mm(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    values, scale = _quantize(x)
    padded = F.pad(values, (0, 0, 0, 32 - len(x))) if x.is_cuda and len(x) <= 16 else values  # cuBLAS wants over 16
    return (torch._int_mm(padded, weight.T)[: len(x)] * scale * weight_scale).to(x.dtype)


def _float_linear(inputs: Inputs, draw: Draw) -> Callable[[], Tensor]:
    weight = (inputs["weight"] * inputs["weight_scale"][:, None]).to(draw.dtype)
    return lambda: F.linear(inputs["x"], weight)


def linear_case(
    *shape: int, use: Use = "test", x: str = "token", per_tensor: bool = False, has: str = "", **options: Any
) -> Case:
    """`shape` ends with in and out. `x` is "token", "tensor", "static", "int8", or "int8 rows" with a scale each."""
    *leading, k, n = shape

    def inputs(draw: Draw) -> Inputs:
        weight = integers(draw, n, k) if use == "test" else _quantize(draw.normal(n, k))[0]
        made = {
            "x": integers(draw, *leading, k) if x.startswith("int8") else draw.normal(*leading, k),
            "weight": weight,
        }
        made["weight_scale"] = random_scales(draw, *([] if per_tensor else [n]), around=max(k, 1) ** -0.5 / 64)
        if x in ("static", "int8", "int8 rows"):  # small enough for a static scale to saturate
            made["input_scale"] = random_scales(draw, *(leading if x == "int8 rows" else []), around=1 / 64)
        if "bias" in has:
            made["bias"] = draw.normal(n)
        if "output_scale" in has:
            made["output_scale"] = random_scales(draw, around=1 / 64)
        return made

    shown = {**({} if x == "token" else {"x": x}), **({"per_tensor": True} if per_tensor else {})}
    label = describe(shape, {**shown, **({"has": has} if has else {}), **options})
    options |= {"input_scale": "tensor"} if x == "tensor" else {}
    return Case(int8_linear, _int_mm, label, inputs, options, use, inference=Inference(oracle.linear, _float_linear))


def _rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight + offset if offset and weight is not None else weight, eps)


_FORMULAS: dict[Any, Callable[..., Tensor]] = {
    int8_quantize: lambda x: x,
    int8_rms_norm: _rms_norm,
    int8_layer_norm: plain_layer_norm,
    int8_swiglu: BASELINES["silu"],
}


def row_case(function: Any, *shape: int, use: Use = "test", has: str = "", mean: float = 0.0, **options: Any) -> Case:
    formula, gated = _FORMULAS[function], function is int8_swiglu

    def inputs(draw: Draw) -> Inputs:
        first = draw.normal(*shape[:-1], shape[-1] * (2 if gated and "up" not in has else 1), mean=mean)
        made = {"gate" if gated else "x": first}
        made |= {name: draw.normal(shape[-1]) for name in ("weight", "bias") if name in has}
        made |= {"up": draw.normal(*shape)} if "up" in has else {}
        return made | ({"scale": random_scales(draw, around=1 / 64)} if "scale" in has else {})

    def baseline(**arguments: Any) -> Any:
        return _quantize(formula(**arguments))

    label, count = describe(shape, {**({"has": has} if has else {}), **options}), math.prod(shape)
    judge = Inference(oracle.producer(formula), int8_bytes=count)
    return Case(function, baseline, label, inputs, options, use, count * (1 + gated), inference=judge)


def _rope(x: Tensor, cos: Tensor, sin: Tensor, input_scale: Tensor, output_scale: Tensor) -> Tensor:
    first, second = (real := x * input_scale).chunk(2, -1)
    y = real * cos + torch.cat([-second, first], -1) * sin
    return (y / output_scale).round().clamp(-128, 127).to(torch.int8)


def rope_case(*shape: int, width: int, table: tuple[int, ...] = (), use: Use = "test", **options: Any) -> Case:
    batch, heads, tokens, size = shape

    def inputs(draw: Draw) -> Inputs:
        angles = draw.normal(*table, tokens, width, std=3.0)
        made = {
            "x": integers(draw, batch, tokens, heads, size).transpose(1, 2),
            "cos": angles.cos(),
            "sin": angles.sin(),
        }
        return made | {
            "input_scale": random_scales(draw, around=0.05),
            "output_scale": random_scales(draw, around=0.05),
        }

    label = describe(shape, {"width": width, **({"table": table[0]} if table else {}), **options})
    judge = Inference(oracle.rope, int8_bytes=2 * math.prod(shape))
    return Case(int8_rope, _rope, label, inputs, options, use, 2 * tokens * width, inference=judge)


def _unpacked_product(x: Tensor, packed: Tensor) -> Tensor:
    weight = torch.cat([(packed.T >> shift & 3).to(torch.int8) - 1 for shift in (0, 2, 4, 6)], 1)
    return torch._int_mm(x, weight.contiguous().T)


def _float_product(inputs: Inputs, draw: Draw) -> Callable[[], Tensor]:
    x = inputs["x"].to(draw.dtype)
    weight = draw.normal(inputs["packed"].shape[1], x.shape[-1]).round().clamp(-1, 1)
    return lambda: F.linear(x, weight)


def ternary_case(*shape: int, use: Use = "test") -> Case:
    *leading, k, n = shape

    def inputs(draw: Draw) -> Inputs:
        return {"x": integers(draw, *leading, k), "packed": integers(draw, (k + 3) // 4, n, dtype=torch.uint8)}

    judge = Inference(oracle.ternary_matmul, _float_product)
    return Case(int8_ternary_matmul, _unpacked_product, describe(shape, {}), inputs, {}, use, inference=judge)


CASES = [
    linear_case(5, 96, 40),
    linear_case(2, 7, 272, 72, has="bias", activation="silu"),
    linear_case(1, 1),
    linear_case(33, 131, 50, x="tensor", per_tensor=True, has="bias"),
    linear_case(19, 64, 129, x="static", has="bias+output_scale"),
    linear_case(70, 144, 24, x="int8", per_tensor=True, has="bias+output_scale", activation="silu"),
    linear_case(3, 4, 15, 7, x="int8 rows", out_dtype=torch.float16),
    linear_case(2, 4200, 9, out_dtype=torch.float32),
    row_case(int8_quantize, 37, 96),
    row_case(int8_quantize, 2, 3, 1031, scale="tensor"),
    row_case(int8_quantize, 9, 50, has="scale"),
    row_case(int8_quantize, 1),
    row_case(int8_rms_norm, 2, 5, 100, has="weight", offset=1.0),
    row_case(int8_rms_norm, 9, 64, has="scale"),
    row_case(int8_rms_norm, 2, 40000, has="weight"),
    row_case(int8_layer_norm, 37, 96, has="weight+bias"),
    row_case(int8_layer_norm, 5, 7, has="bias+scale"),
    row_case(int8_layer_norm, 2, 20000, has="weight+bias", mean=10.0),
    row_case(int8_swiglu, 37, 96, has="up"),
    row_case(int8_swiglu, 2, 5, 7, has="scale"),
    row_case(int8_swiglu, 2, 20000),
    rope_case(2, 3, 9, 16, width=16, table=(2,)),
    rope_case(2, 4, 5, 40, width=12, half_tables=True),
    rope_case(1, 1, 70, 20, width=12, table=(1,), interleaved=True),
    ternary_case(5, 96, 40),
    ternary_case(2, 40, 531, 70),
    ternary_case(1, 1),
    linear_case(8192, 4096, 14336, use="gpu"),
    linear_case(8192, 14336, 4096, use="gpu"),
    linear_case(256, 4096, 14336, use="gpu"),
    linear_case(32, 4096, 14336, use="gpu"),
    linear_case(1, 4096, 14336, use="gpu"),
    ternary_case(8192, 4096, 14336, use="gpu"),
    ternary_case(32, 4096, 14336, use="gpu"),
    row_case(int8_quantize, 32768, 4096, use="gpu"),
    row_case(int8_rms_norm, 32768, 4096, use="gpu", has="weight"),
    row_case(int8_layer_norm, 32768, 4096, use="gpu", has="weight+bias"),
    row_case(int8_swiglu, 16384, 14336, use="gpu", has="up"),
    rope_case(8, 32, 4096, 128, width=128, use="gpu"),
    linear_case(1, 2048, 2048, use="cpu"),
    linear_case(512, 2048, 2048, use="cpu"),
]
