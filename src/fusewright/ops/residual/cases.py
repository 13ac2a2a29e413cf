"""Shapes and options at which the attention residual is tested and timed."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.case import Case, Draw, Use, describe
from fusewright.ops.residual.api import attention_residual


def plain_attention_residual(
    sources: Any, query: Tensor, partial: Tensor | None = None, norm_weight: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """`sources` may be a list. None is stacked, which would copy them all."""
    values = [*sources, *([] if partial is None else [partial])]
    shares = torch.stack([F.rms_norm(s, query.shape, query, eps).sum(-1, keepdim=True) for s in values]).softmax(0)
    y = shares[0] * values[0]
    for share, s in zip(shares[1:], values[1:], strict=True):
        y = torch.addcmul(y, share, s)
    return y if norm_weight is None else F.rms_norm(y, query.shape, norm_weight, eps)


def _case(*shape: int, use: Use = "test", has: str = "", sharpness: float = 1.0, **options: Any) -> Case:
    """`sharpness` is the spread of the scores."""

    def inputs(draw: Draw) -> dict[str, Any]:
        width = shape[-1]
        tensors = {"sources": draw.leaf(*shape), "query": draw.leaf(width, std=sharpness * width**-0.5)}
        if "partial" in has:
            tensors["partial"] = draw.leaf(*shape[1:], std=3.0)
        if "norm_weight" in has:
            tensors["norm_weight"] = draw.leaf(width, std=0.3, mean=1.0)
        return tensors

    shown = {**({"has": has} if has else {}), **({"sharpness": sharpness} if sharpness != 1 else {}), **options}
    count = shape[0] + ("partial" in has)
    elements = (3 * count + 2) * math.prod(shape[1:])
    return Case(attention_residual, plain_attention_residual, describe(shape, shown), inputs, options, use, elements)


CASES = [
    _case(3, 13, 96, has="partial+norm_weight"),
    _case(4, 2, 5, 100),
    _case(1, 7, 33, has="norm_weight"),
    _case(1, 9, 1031, has="partial", eps=0.5),
    _case(3, 5, 4100, has="partial+norm_weight"),
    _case(9, 21, 64, has="norm_weight", sharpness=8.0),
    _case(2, 5, 48, sharpness=0.0),
    _case(4, 16384, 1024, has="partial+norm_weight", use="gpu"),
    _case(8, 8192, 7168, has="partial+norm_weight", use="gpu"),
    _case(4, 1024, 512, has="partial+norm_weight", use="cpu"),
]
