"""Shapes and options at which the gated MLP is tested and timed. The wrapper takes each tensor by name."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.cases import BASELINES
from fusewright.ops.block import api
from fusewright.ops.case import Case, Draw, Use, describe
from fusewright.ops.projection.description import Dense, Lora, Projection

_RANK, _SCALE = 4, 0.5


def _parameters(draw: Draw, shapes: dict[str, tuple[int, int]], has: str) -> dict[str, Tensor]:
    tensors = {}
    for name, (rows, width) in shapes.items():
        tensors[f"{name}_weight"] = draw.leaf(rows, width, std=width**-0.5)
        if "bias" in has:
            tensors[f"{name}_bias"] = draw.leaf(rows)
        if "lora" in has:
            tensors[f"{name}_a"] = draw.leaf(_RANK, width, std=width**-0.5)
            tensors[f"{name}_b"] = draw.leaf(rows, _RANK, std=_RANK**-0.5)
    return tensors


def _projection(name: str, tensors: dict[str, Any]) -> Projection:
    lora = Lora(tensors[f"{name}_a"], tensors[f"{name}_b"], _SCALE) if f"{name}_a" in tensors else None
    return Projection(Dense(tensors[f"{name}_weight"]), tensors.get(f"{name}_bias"), lora)


def _apply(name: str, x: Tensor, tensors: dict[str, Any]) -> Tensor:
    y = F.linear(x, tensors[f"{name}_weight"], tensors.get(f"{name}_bias"))
    return y + _SCALE * (x @ tensors[f"{name}_a"].T @ tensors[f"{name}_b"].T) if f"{name}_a" in tensors else y


def gated_mlp(x: Tensor, activation: str, **tensors: Any) -> Tensor:
    names = [name for name in ("gate", "up", "down") if f"{name}_weight" in tensors]
    return api.gated_mlp(x, [_projection(name, tensors) for name in names], activation)


def _gated_mlp(x: Tensor, activation: str, **tensors: Any) -> Tensor:
    parts = [_apply(name, x, tensors) for name in ("gate", "up") if f"{name}_weight" in tensors]
    return _apply("down", BASELINES[activation](*parts), tensors)


def mlp_case(*shape: int, inner: int, use: Use = "test", has: str = "", activation: str = "silu") -> Case:
    """`has` joins any of packed, bias and lora with plus signs."""
    width = shape[-1]

    def inputs(draw: Draw) -> dict[str, Any]:
        first = {"gate": (2 * inner, width)} if "packed" in has else {"gate": (inner, width), "up": (inner, width)}
        return {"x": draw.leaf(*shape), **_parameters(draw, first | {"down": (width, inner)}, has)}

    label = describe((*shape, inner), {"has": has} if has else {})
    flops = 18 * math.prod(shape) * inner  # three layers, three products each
    return Case(gated_mlp, _gated_mlp, label, inputs, {"activation": activation}, use, flops=flops)


CASES = [
    mlp_case(2, 5, 24, inner=40),
    mlp_case(9, 24, inner=33, has="packed", activation="gelu_tanh"),
    mlp_case(7, 24, inner=40, activation="situ"),
    mlp_case(19, 40, inner=24, has="bias", activation="gelu_tanh"),
    mlp_case(2, 9, 24, inner=40, has="bias+lora"),
    mlp_case(19, 24, inner=40, has="packed+lora"),
    mlp_case(16384, 2048, inner=8192, use="gpu"),
]
