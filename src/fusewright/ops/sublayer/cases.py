"""Shapes and options at which the sublayers are tested and timed. The wrappers take each tensor by name."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.cases import BASELINES
from fusewright.ops.case import Case, Draw, Use, describe, widen
from fusewright.ops.sublayer import api
from fusewright.ops.sublayer.reference import Linear, Scaling

_RANK, _SCALE = 4, 0.5


def _parameters(draw: Draw, shapes: dict[str, tuple[int, int]], has: str) -> dict[str, Tensor]:
    tensors = {}
    for name, (rows, width) in shapes.items():
        tensors[f"{name}_weight"] = draw.leaf(rows, width, std=width**-0.5)
        if "bias" in has:
            tensors[f"{name}_bias"] = draw.leaf(rows)
        if "lora" in has and name != "k":  # one of a group goes without
            tensors[f"{name}_a"] = draw.leaf(_RANK, width, std=width**-0.5)
            tensors[f"{name}_b"] = draw.leaf(rows, _RANK, std=_RANK**-0.5)
    return tensors


def _linear(name: str, tensors: dict[str, Any]) -> Any:
    parts = [tensors.get(f"{name}_{part}") for part in ("weight", "bias", "a", "b")]
    return None if parts[0] is None else Linear(*parts)._replace(scale=_SCALE)  # type: ignore[arg-type]


def _apply(name: str, x: Tensor, tensors: dict[str, Any]) -> Tensor:
    y = F.linear(x, tensors[f"{name}_weight"], tensors.get(f"{name}_bias"))
    return y + _SCALE * (x @ tensors[f"{name}_a"].T @ tensors[f"{name}_b"].T) if f"{name}_a" in tensors else y


def _norm(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else weight * (widen(x) * (widen(x).square().mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)


_LLAMA = Scaling(cast_before_weight=True)


def gated_mlp(x: Tensor, activation: str, adds: bool, norm_weight: Tensor | None = None, **tensors: Any) -> Tensor:
    gate, up, down = [_linear(name, tensors) for name in ("gate", "up", "down")]
    return api.gated_mlp(x, gate, up, down, activation=activation, norm_weight=norm_weight, scaling=_LLAMA, adds=adds)


def _gated_mlp(x: Tensor, activation: str, adds: bool, norm_weight: Tensor | None = None, **tensors: Any) -> Tensor:
    normed = _norm(x, norm_weight)
    parts = [_apply(name, normed, tensors) for name in ("gate", "up") if f"{name}_weight" in tensors]
    y = _apply("down", BASELINES[activation](*parts), tensors)
    return x + y if adds else y


def mlp_case(*shape: int, inner: int, use: Use = "test", has: str = "", activation: str = "silu") -> Case:
    """`has` joins any of packed, norm, residual, bias and lora with plus signs."""
    width = shape[-1]

    def inputs(draw: Draw) -> dict[str, Any]:
        first = {"gate": (2 * inner, width)} if "packed" in has else {"gate": (inner, width), "up": (inner, width)}
        norm = {"norm_weight": draw.leaf(width, mean=1.0, std=0.2)} if "norm" in has else {}
        return {"x": draw.leaf(*shape), **norm, **_parameters(draw, first | {"down": (width, inner)}, has)}

    label = describe((*shape, inner), {"has": has} if has else {})
    flops = 18 * math.prod(shape) * inner  # three layers, three products each
    options = {"activation": activation, "adds": "residual" in has}
    return Case(gated_mlp, _gated_mlp, label, inputs, options, use, flops=flops)


def rotated_qkv(x: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor, **tensors: Any) -> tuple[Tensor, ...]:
    """The last result adds an output projection to x, with v in place of attention's result."""
    weights = tensors.get("q_norm"), tensors.get("k_norm")
    q, k, v, rows = api.rotated_qkv(
        x, norm_weight, [_linear(name, tensors) for name in "qkv"], cos, sin,
        scaling=_LLAMA, head_weights=weights, head_scaling=_LLAMA, adds=True,
    )  # fmt: skip
    return q, k, v, api.add_projection(rows, v, _linear("o", tensors)).view(x.shape)


def _rotated_qkv(x: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor, **tensors: Any) -> tuple[Tensor, ...]:
    normed, size = _norm(x, norm_weight), cos.shape[2]
    q, k, v = [_apply(name, normed, tensors) for name in "qkv"]
    rotated = []
    for name, y in (("q", q), ("k", k)):
        y = _norm(y.unflatten(2, (-1, size)), tensors.get(f"{name}_norm")).transpose(1, 2)
        swapped = torch.cat([-y[..., size // 2 :], y[..., : size // 2]], -1)
        rotated.append(y * cos[:, None] + swapped * sin[:, None])
    return *rotated, v, x + _apply("o", v, tensors)


def qkv_case(batch: int, tokens: int, width: int, heads: tuple[int, int], size: int, has: str = "") -> Case:
    """`has` joins any of heads (their norms), tables (one for each row), bias and lora with plus signs."""
    q, k = heads[0] * size, heads[1] * size

    def inputs(draw: Draw) -> dict[str, Any]:
        angles = draw.normal(batch if "tables" in has else 1, tokens, size)
        norms = {"norm_weight": width} | ({"q_norm": size, "k_norm": size} if "heads" in has else {})
        return {
            "x": draw.leaf(batch, tokens, width),
            "cos": angles.cos(),
            "sin": angles.sin(),
            **{name: draw.leaf(count, mean=1.0, std=0.2) for name, count in norms.items()},
            **_parameters(draw, {"q": (q, width), "k": (k, width), "v": (k, width), "o": (width, k)}, has),
        }

    shown = {"heads": f"{heads[0]}+{heads[1]}", "size": size} | ({"has": has} if has else {})
    flops = 6 * batch * tokens * width * (q + 3 * k)
    return Case(rotated_qkv, _rotated_qkv, describe((batch, tokens, width), shown), inputs, {}, "test", flops=flops)


CASES = [
    mlp_case(2, 5, 24, inner=40),
    mlp_case(9, 24, inner=33, has="packed", activation="gelu_tanh"),
    mlp_case(7, 24, inner=40, activation="situ"),
    mlp_case(2, 9, 24, inner=40, has="norm+residual"),
    mlp_case(19, 40, inner=24, has="norm+bias", activation="gelu_tanh"),
    mlp_case(2, 9, 24, inner=40, has="norm+residual+bias+lora"),
    mlp_case(19, 24, inner=40, has="packed+lora"),
    qkv_case(2, 9, 40, (4, 2), 16),
    qkv_case(2, 9, 40, (3, 1), 12, has="heads+tables"),
    qkv_case(1, 19, 24, (2, 2), 16, has="bias"),
    qkv_case(2, 9, 24, (4, 2), 16, has="heads+bias+lora"),
    mlp_case(16384, 2048, inner=8192, use="gpu"),
]
