"""Shapes and options at which the gated activations are tested and timed."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.api import gated_mlp, geglu, swiglu
from fusewright.ops.case import Case, Draw, Use, describe


def _swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return F.silu(gate) * up


def _geglu(gate: Tensor, up: Tensor | None = None, approximate: str = "tanh") -> Tensor:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return F.gelu(gate, approximate=approximate) * up


def _case(
    function: Any, *shape: int, use: Use = "test", packed: bool = False, std: float = 1.0, **options: Any
) -> Case:
    def inputs(draw: Draw) -> dict[str, Any]:
        if packed:
            return {"gate": draw.leaf(*shape[:-1], 2 * shape[-1], std=std)}
        return {"gate": draw.leaf(*shape, std=std), "up": draw.leaf(*shape)}

    shown = {**options, **({"packed": True} if packed else {}), **({"std": std} if std != 1 else {})}
    # Forward: two reads and a write. Backward: three reads and two writes.
    baseline = _swiglu if function is swiglu else _geglu
    return Case(function, baseline, describe(shape, shown), inputs, options, use, 8 * math.prod(shape))


def _gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, down_weight: Tensor, activation: str
) -> Tensor:
    parts = [x @ weight.T for weight in (gate_weight, up_weight) if weight is not None]
    return (_swiglu if activation == "silu" else _geglu)(*parts) @ down_weight.T


def _mlp_case(*shape: int, inner: int, use: Use = "test", packed: bool = False, activation: str = "silu") -> Case:
    width = shape[-1]

    def inputs(draw: Draw) -> dict[str, Any]:
        return {
            "x": draw.leaf(*shape),
            "gate_weight": draw.leaf(inner * (1 + packed), width, std=width**-0.5),
            "up_weight": None if packed else draw.leaf(inner, width, std=width**-0.5),
            "down_weight": draw.leaf(width, inner, std=inner**-0.5),
        }

    label = describe((*shape, inner), {"packed": True} if packed else {})
    flops = 18 * math.prod(shape) * inner  # three layers, three products each
    return Case(gated_mlp, _gated_mlp, label, inputs, {"activation": activation}, use, flops=flops)


CASES = [
    _case(swiglu, 37, 96),
    _case(swiglu, 2, 3, 1031),
    _case(swiglu, 1),
    _case(swiglu, 9, 64, std=100.0),
    _case(swiglu, 2, 5, 48, packed=True),
    _case(swiglu, 5, 7, packed=True),
    _case(geglu, 37, 96),
    _case(geglu, 37, 96, approximate="none"),
    _case(geglu, 9, 64, std=100.0),
    _case(geglu, 9, 50, packed=True, approximate="none"),
    _mlp_case(2, 5, 24, inner=40),
    _mlp_case(9, 24, inner=33, packed=True, activation="gelu_tanh"),
    _case(swiglu, 16384, 14336, use="gpu"),
    _case(swiglu, 16384, 8192, use="gpu", packed=True),
    _case(geglu, 16384, 14336, use="gpu"),
    _mlp_case(16384, 2048, inner=8192, use="gpu"),
    _case(swiglu, 1024, 2048, use="cpu"),
    _case(geglu, 1024, 2048, use="cpu"),
]
