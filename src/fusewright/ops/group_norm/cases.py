"""Shapes and options at which `group_norm` is tested and timed."""

import math
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.case import Case, Draw, Use, describe
from fusewright.ops.group_norm.api import group_norm


def _group_norm(x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    ones = x.new_ones(x.shape[1]) if weight is None and bias is not None else weight  # PyTorch's backward needs one
    return torch.group_norm(x, num_groups, ones, bias)


def group_case(*shape: int, groups: int, has: str = "weight+bias", mean: float = 0.5, use: Use = "test") -> Case:
    def inputs(draw: Draw) -> dict[str, Any]:
        return {"x": draw.leaf(*shape, mean=mean)} | {name: draw.leaf(shape[1]) for name in has.split("+") if name}

    extras = ({} if has == "weight+bias" else {"has": has or "nothing"}) | ({} if mean == 0.5 else {"mean": mean})
    label = describe(shape, {"groups": groups} | extras)
    return Case(group_norm, _group_norm, label, inputs, {"num_groups": groups}, use, 5 * math.prod(shape))


CASES = [
    group_case(3, 12, 5, 7, groups=4),
    group_case(5, 600, groups=2, has="weight"),
    group_case(2, 6, 1500, groups=6, has=""),
    group_case(1, 10, 70, 70, groups=2, has="bias", mean=30.0),
    group_case(64, 512, 64, 64, groups=32, use="gpu"),
    group_case(256, 640, 32, 32, groups=32, use="gpu"),
    group_case(8, 128, 32, 32, groups=32, use="cpu"),
]
