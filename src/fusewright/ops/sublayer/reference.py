"""The sublayers in plain PyTorch: their definition, and the backend of last resort."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.activation.reference import GluOptions, glu
from fusewright.ops.norm.reference import NormOptions, norm
from fusewright.ops.rope.reference import RopeOptions, rope


class Linear(NamedTuple):
    """`x @ weight.T + bias + scale * x @ lora_a.T @ lora_b.T`."""

    weight: Tensor
    bias: Tensor | None = None
    lora_a: Any = None
    lora_b: Any = None
    scale: float = 1.0

    def of(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight, self.bias)
        return y if self.lora_a is None else y.add(F.linear(F.linear(x, self.lora_a), self.lora_b), alpha=self.scale)


SLOTS = 4
"""The tensors of a `Linear`. A backend takes them in a row, and the scales among its options."""


def linears_of(tensors: Sequence[Any], scales: Sequence[float]) -> list[Linear]:
    """Without those that are absent."""
    found = [Linear(*tensors[SLOTS * i : SLOTS * i + SLOTS], scale) for i, scale in enumerate(scales)]  # type: ignore[call-arg,arg-type]
    return [linear for linear in found if linear.weight is not None]


class Scaling(NamedTuple):
    """An RMSNorm's settings."""

    eps: float = 1e-6
    offset: float = 0.0
    cast_before_weight: bool = False


class MlpOptions(NamedTuple):
    eps: float
    offset: float
    cast_before_weight: bool
    adds: bool
    scales: Sequence[float]
    activation: str
    learns: bool


class QkvOptions(NamedTuple):
    eps: float
    offset: float
    cast_before_weight: bool
    adds: bool
    scales: Sequence[float]
    heads: Scaling


def norm_options(scaling: Any, dtype: torch.dtype) -> NormOptions:
    return NormOptions(scaling.eps, dtype, False, scaling.offset, scaling.cast_before_weight)


def _normed(scaling: Any, x: Tensor, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x if weight is None else norm(norm_options(scaling, dtype), x, None, None, weight, None)[0]


def gated_mlp(options: MlpOptions, x: Tensor, norm_weight: Tensor | None, *tensors: Any) -> tuple[Tensor]:
    *inner, down = linears_of(tensors, options.scales)
    normed = _normed(options, x, norm_weight, down.weight.dtype)
    gate, up, *_ = *[linear.of(normed) for linear in inner], None
    y = down.of(glu(GluOptions(options.activation), gate, up))  # type: ignore[arg-type]
    return (x + y if options.adds else y,)


def rotated_qkv(
    options: QkvOptions, x: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor, *tensors: Any
) -> tuple[Tensor, ...]:
    q_weight, k_weight, dtype = tensors[0], tensors[1], tensors[2].dtype
    normed = _normed(options, x, norm_weight, dtype)
    q, k, v = [linear.of(normed) for linear in linears_of(tensors[2:], options.scales)]
    q, k = [
        _normed(options.heads, y.unflatten(2, (-1, cos.shape[2])), weight, dtype).transpose(1, 2)
        for y, weight in ((q, q_weight), (k, k_weight))
    ]
    residual = [x.flatten(0, 1).clone()] if options.adds else []
    return *rope(RopeOptions(False, False, dtype, dtype), q, k, cos, sin), v, *residual
