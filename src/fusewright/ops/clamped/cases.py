"""Shapes and options at which `clamped_swiglu` is tested and timed."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.case import Case, Draw, Inference, Use, describe
from fusewright.ops.clamped.api import clamped_swiglu


def plain_clamped(x: Tensor, alpha: float = 1.702, limit: float | None = 7.0, **scales: Tensor) -> Tensor:
    x = x * scales["input_scale"].to(x.dtype) if scales else x
    gate, linear = x[..., ::2], x[..., 1::2]
    if limit is not None:
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
    y = gate * torch.sigmoid(alpha * gate) * (linear + 1)
    return y / scales["expected_scale"].to(x.dtype) if scales else y


def _case(*shape: int, use: Use = "test", **options: Any) -> Case:
    """The last of `shape` is the result's width."""
    label = describe(shape, options)

    def inputs(draw: Draw) -> dict[str, Any]:
        return {"x": draw.leaf(*shape[:-1], 2 * shape[-1], std=4.0)}

    return Case(clamped_swiglu, plain_clamped, label, inputs, options, use, 8 * torch.Size(shape).numel())


def _plain_fp8(x: Tensor, input_scale: Tensor, expected_scale: Tensor, actual_scale: Tensor, saturate: bool) -> Tensor:
    y = plain_clamped(x.float() * input_scale)
    actual_scale.copy_(torch.maximum(actual_scale, y.abs().max() / 448 + 1e-30))
    return (y / expected_scale).clamp(-448, 448).to(x.dtype)


def _check_fp8(result: Tensor, x: Tensor, input_scale: Tensor, expected_scale: Tensor, **others: Any) -> float:
    """Each element is within half a step of float64's."""
    exact = (plain_clamped(x.double() * input_scale.double()) / expected_scale.double()).clamp(-448, 448)
    step = exact.abs().clamp(min=2**-6).log2().floor().exp2() / 8
    worst = float(((result.double() - exact).abs() / (0.5001 * step)).max())
    assert worst <= 1, f"an element is off by {worst / 2:.2f} steps"
    return worst


def fp8_case(rows: int, width: int, use: Use) -> Case:
    def inputs(draw: Draw) -> dict[str, Any]:
        numbers = {"input_scale": 0.05, "expected_scale": 0.1, "actual_scale": 0.0}
        x = draw.normal(rows, 2 * width, std=80.0).clamp_(-448, 448).to(torch.float8_e4m3fn)
        return {"x": x} | {name: torch.full((1,), value, device=draw.device) for name, value in numbers.items()}

    judge = Inference(_check_fp8, int8_bytes=3 * rows * width)
    return Case(clamped_swiglu, _plain_fp8, f"{rows}x{width} fp8", inputs, {"saturate": True}, use, inference=judge)


CASES = [
    _case(37, 96),
    _case(2, 5, 131, limit=None),
    _case(9, 1, alpha=1.0, limit=0.5),
    _case(65536, 2880, use="gpu"),
    fp8_case(65536, 2880, "gpu"),
    _case(1024, 2880, use="cpu"),
]
