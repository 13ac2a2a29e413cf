"""A linear layer as plain data. A new kind of weight is one more class with the members of `Weight`."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class Weight(Protocol):
    """A NamedTuple of tensors and hashable settings."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Outputs, inputs."""

    @property
    def matrix(self) -> Tensor | None:
        """The parameter, if it is stored as a matrix of floats. Only that can be trained."""

    def write(self, out: Tensor) -> None:
        """Fills a contiguous matrix of floats."""


class Dense(NamedTuple):
    matrix: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def write(self, out: Tensor) -> None:
        out.copy_(self.matrix)


class FourBit(NamedTuple):
    """bitsandbytes' NF4 and FP4. Element i is `code[nibble i] * scales[i // block]`, a byte's high nibble first."""

    shape: tuple[int, ...]
    packed: Tensor
    code: Tensor
    scales: Tensor
    block: int
    outer_code: Tensor | None = None
    """With double quantisation, `scales` are bytes, which these four expand in the same way."""
    outer_scales: Tensor | None = None
    offset: Tensor | None = None
    outer_block: int = 1
    low_first: bool = False
    """The other order of nibbles, which compressed-tensors has."""

    @property
    def matrix(self) -> None:
        return None

    def write(self, out: Tensor) -> None:
        from fusewright.ops.projection.four_bit_kernel import expand

        expand(self, out)


class Lora(NamedTuple):
    """Adds `scale * dropout(x) @ down.T @ up.T`. Both have one dtype. `Products` takes them contiguous."""

    down: Tensor
    up: Tensor
    scale: float
    dropout: float = 0.0

    def contiguous(self) -> "Lora":
        return self._replace(down=self.down.contiguous(), up=self.up.contiguous())


class Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None = None
    lora: Lora | None = None
    in_fp8: bool = False
    """Whether the weight's three products round their operands to FP8."""

    @property
    def is_trained(self) -> bool:
        return (matrix := self.weight.matrix) is not None and matrix.requires_grad

    def floats(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """The weight as it is stored, or else expanded to `dtype`."""
        if (matrix := self.weight.matrix) is None:
            self.weight.write(matrix := like.new_empty(self.weight.shape, dtype=dtype))
        return matrix

    def of(self, x: Tensor) -> Tensor:
        """Its definition, but for FP8's rounding."""
        y = F.linear(x, self.floats(x, x.dtype), self.bias)
        if self.lora is None:
            return y
        down, up, scale, dropout = self.lora
        return (y + scale * F.linear(F.linear(F.dropout(x.to(down.dtype), dropout), down), up)).to(y.dtype)
