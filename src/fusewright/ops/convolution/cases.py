"""Shapes and options at which the convolution is tested and timed."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import Case, Draw, Use, describe, spans
from fusewright.ops.convolution.api import causal_conv1d


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    activation: str | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    y, finals, (width, _, taps) = torch.zeros_like(x), [], weight.shape
    for rows, start, end in spans(x, cu_seqlens):
        past = x.new_zeros(len(x), width, taps) if initial_state is None else initial_state[rows]
        row = torch.cat([past, x[:, start:end].mT], -1)
        mixed = F.conv1d(row, weight, bias, groups=width)[..., 1:].mT
        y[:, start:end] = F.silu(mixed) if activation else mixed
        finals.append(row[..., -taps:])
    return y, torch.cat(finals) if output_final_state else None


def convolution_case(
    *shape: int,
    taps: int = 4,
    has: str = "",
    bounds: tuple[int, ...] | None = None,
    use: Use = "test",
    forward_only: bool = False,
    **options: Any,
) -> Case:
    def inputs(draw: Draw) -> dict[str, Any]:
        made = {"x": draw.leaf(*shape), "weight": draw.leaf(shape[2], 1, taps)}
        made |= {"bias": draw.leaf(shape[2])} if "bias" in has else {}
        if "state" in has:
            made["initial_state"] = draw.leaf(len(bounds) - 1 if bounds else shape[0], shape[2], taps)
        return made | ({"cu_seqlens": torch.tensor(bounds, device=draw.device)} if bounds else {})

    shown = {"taps": taps, "has": has, "bounds": bounds and ",".join(map(str, bounds)), **options}
    if bounds and len(bounds) > 8:
        shown |= {"bounds": None, "sequences": len(bounds) - 1}
    options |= {"output_final_state": True} if "state" in has else {}
    label = describe(shape, {name: value for name, value in shown.items() if value})
    # Forward: x in and y out, and so for the states. Backward: x and dy in, and dx out.
    states = 2 * (len(bounds) - 1 if bounds else shape[0]) * shape[2] * taps if "state" in has else 0
    elements = 2 * math.prod(shape) + states if forward_only else 5 * math.prod(shape) + 2 * states
    return Case(causal_conv1d, _convolve, label, inputs, options, use, elements, forward_only=forward_only)


_DOCUMENTS = (0, 1931, 2050, 2087, 5210, 5873, 6001, 8190, 8703, 9950, 10021, 12500, 12811, 14007, 15500, 15519, 16384)


CASES = [
    convolution_case(2, 9, 24, has="bias+state", activation="silu"),
    convolution_case(3, 1, 5, has="state"),
    convolution_case(1, 20, 7, has="bias+state", bounds=(1, 1, 3, 4, 15, 15, 18), activation="silu"),
    convolution_case(1, 9, 8, taps=1, bounds=(0, 4, 9)),
    convolution_case(2, 37, 32, taps=7, has="bias", activation="silu"),
    convolution_case(4, 4096, 4096, activation="silu", use="gpu"),
    convolution_case(1, 16384, 12288, activation="silu", use="gpu"),
    convolution_case(1, 16384, 4096, bounds=_DOCUMENTS, activation="silu", use="gpu"),
    convolution_case(256, 1, 4096, has="state", activation="silu", use="gpu", forward_only=True),
]
