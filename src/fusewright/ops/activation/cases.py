"""Shapes and options at which the gated activations are tested and timed."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.api import geglu, situ_glu, swiglu
from fusewright.ops.case import Case, Draw, Use, describe


def _swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return F.silu(gate) * up


def _geglu(gate: Tensor, up: Tensor | None = None, approximate: str = "tanh") -> Tensor:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return F.gelu(gate, approximate=approximate) * up


def _situ_glu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return 4 * F.tanh(gate / 4) * F.sigmoid(gate) * (25 * F.tanh(up / 25))


BASELINES: dict[str, Any] = {"silu": _swiglu, "gelu_tanh": _geglu, "situ": _situ_glu}


def _case(
    function: Any, *shape: int, use: Use = "test", packed: bool = False, std: float = 1.0, **options: Any
) -> Case:
    def inputs(draw: Draw) -> dict[str, Any]:
        if packed:
            return {"gate": draw.leaf(*shape[:-1], 2 * shape[-1], std=std)}
        return {"gate": draw.leaf(*shape, std=std), "up": draw.leaf(*shape)}

    shown = {**options, **({"packed": True} if packed else {}), **({"std": std} if std != 1 else {})}
    # Forward: two reads and a write. Backward: three reads and two writes.
    baseline: Any = {swiglu: _swiglu, geglu: _geglu, situ_glu: _situ_glu}[function]
    return Case(function, baseline, describe(shape, shown), inputs, options, use, 8 * math.prod(shape))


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
    _case(swiglu, 16384, 14336, use="gpu"),
    _case(swiglu, 16384, 8192, use="gpu", packed=True),
    _case(geglu, 16384, 14336, use="gpu"),
    _case(swiglu, 1024, 2048, use="cpu"),
    _case(geglu, 1024, 2048, use="cpu"),
]
SITU = [
    _case(situ_glu, 37, 96),
    _case(situ_glu, 9, 64, std=100.0, packed=True),
    _case(situ_glu, 9, 50, std=1e-2, packed=True),
    _case(situ_glu, 16384, 14336, use="gpu"),
    _case(situ_glu, 1024, 2048, use="cpu"),
]
