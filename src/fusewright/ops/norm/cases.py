"""Shapes and options at which the norms are tested and timed."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import Case, Draw, Use, describe, widen
from fusewright.ops.norm.api import add_rms_norm, layer_norm, rms_norm


def _rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    cast: str = "last",
    gate_activation: str = "silu",
    gate_position: str = "after",
) -> Tensor:
    shape = x.shape[-1:]
    if gate is None and cast == "last" and not offset and (weight is None or weight.dtype is x.dtype):
        return F.rms_norm(x, shape, weight, eps)
    gating = 1.0 if gate is None else getattr(F, gate_activation)(widen(gate))
    y = F.rms_norm(widen(x) * (gating if gate_position == "before" else 1.0), shape, None, eps)
    y = y.to(x.dtype) if cast == "before_weight" else y
    if weight is not None:
        y = y * (widen(weight) + offset if offset else weight)
    dtype = y.dtype if cast == "before_weight" else x.dtype
    return (y * (gating if gate_position == "after" else 1.0)).to(dtype)


def _add_rms_norm(x: Tensor, residual: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, **rest), total


def plain_layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


_FUNCTIONS: dict[str, Any] = {
    "rms": (rms_norm, _rms_norm),
    "add": (add_rms_norm, _add_rms_norm),
    "layer": (layer_norm, plain_layer_norm),
}


def _case(
    kind: str, *shape: int, use: Use = "test", has: str = "weight", std: float = 1.0, mean: float = 0.0, **options: Any
) -> Case:
    """`has` names the optional tensors. A `fp32_weight` or `fp32_residual` stays float32 whatever x's dtype."""
    names = has.split() + ["residual"] * (kind == "add" and "residual" not in has)

    def inputs(draw: Draw) -> dict[str, Any]:
        tensors = {"x": draw.leaf(*shape, std=std, mean=mean)}
        for name in names:
            dtype, name = torch.float32 if name.startswith("fp32_") else None, name.removeprefix("fp32_")
            tensors[name] = draw.leaf(*(shape[-1:] if name in ("weight", "bias") else shape), dtype=dtype)
        return tensors

    # Forward reads x and writes y; backward reads x and dy and writes dx. A residual or a gate adds three passes.
    passes = 5 + 3 * (kind == "add" or "gate" in names)
    shown = {**({} if has == "weight" else {"has": has.replace(" ", "+") or "nothing"}), **options}
    shown |= {"std": std} if std != 1 else {"mean": mean} if mean else {}
    function, baseline = _FUNCTIONS[kind]
    return Case(function, baseline, describe(shape, shown), inputs, options, use, passes * math.prod(shape))


CASES = [
    _case("rms", 37, 96),
    _case("rms", 2, 3, 5, 128, cast="before_weight"),
    _case("rms", 5, 1, eps=0.5),
    _case("rms", 7),
    _case("rms", 3, 4099, offset=1.0),
    _case("rms", 9, 64, has="fp32_weight", cast="before_weight"),
    _case("rms", 9, 64, has="fp32_weight", offset=1.0),
    _case("rms", 9, 33, has=""),
    _case("rms", 9, 64, std=1e-3),
    _case("rms", 9, 64, std=300.0),
    _case("rms", 3, 12288),
    _case("rms", 2, 70001),
    _case("rms", 9, 80, has="weight gate", cast="before_weight"),
    _case("rms", 9, 80, has="weight gate", gate_position="before"),
    _case("rms", 9, 80, has="gate", gate_activation="sigmoid"),
    _case("rms", 2, 17000, has="weight gate", gate_position="before", gate_activation="sigmoid"),
    _case("rms", 2, 17000, has="weight gate", offset=1.0),
    _case("add", 37, 96),
    _case("add", 2, 5, 100, offset=1.0),
    _case("add", 9, 64, has="weight fp32_residual", cast="before_weight"),
    _case("add", 2, 17000, has=""),
    _case("layer", 37, 96, has="weight bias"),
    _case("layer", 2, 5, 100),
    _case("layer", 9, 33, has="bias"),
    _case("layer", 5, 1, has="weight bias", eps=0.5),
    _case("layer", 9, 64, has="", mean=100.0),
    _case("layer", 2, 70001, has="weight bias", mean=100.0),
    _case("rms", 32768, 4096, use="gpu"),
    _case("rms", 1048576, 128, use="gpu"),
    _case("rms", 8192, 1024, use="gpu"),
    replace(_case("rms", 8, 4096, use="gpu"), label="8x4096 forward", forward_only=True, elements=2 * 8 * 4096),
    _case("rms", 32768, 4096, use="gpu", has="weight gate"),
    _case("add", 32768, 4096, use="gpu"),
    _case("layer", 32768, 4096, use="gpu", has="weight bias"),
    _case("rms", 2048, 1024, use="cpu"),
    _case("add", 2048, 1024, use="cpu"),
    _case("layer", 2048, 1024, use="cpu", has="weight bias"),
]
