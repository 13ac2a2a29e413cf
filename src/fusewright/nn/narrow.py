"""A quantised model's linear layer with 4-bit or FP8 weights."""

from typing import Any

import torch
from torch import Tensor

from fusewright.nn.int8 import QuantizedLinear, frozen
from fusewright.ops.narrow.api import narrow_linear
from fusewright.ops.narrow.reference import Before


class NarrowLinear(QuantizedLinear):
    """`weight` and `weight_scale` are as `ops.narrow.reference` has them. With a `group`, the weights have 4 bits."""

    def __init__(self, inputs: int, outputs: int, group: int | None, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features, self.out_features, self.group = inputs, outputs, group
        shape, stored = ((outputs, inputs // 8), torch.int32) if group else ((outputs, inputs), torch.uint8)
        self.weight = frozen(torch.zeros(shape, dtype=stored, device=device))
        scales = (outputs, inputs // group) if group else (outputs, 1)
        self.weight_scale = frozen(torch.ones(scales, dtype=dtype if group else torch.float32, device=device))

    @property
    def format(self) -> str:
        return f"int4/{self.group}" if self.group else "fp8"

    @staticmethod
    def multiply(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, scale: Any, **options: Any) -> Tensor:
        """These schemes take no scale. In its place may be the step that makes the input."""
        return narrow_linear(x, weight, scales, bias, scale if type(scale) is Before else None)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, format={self.format!r}"
