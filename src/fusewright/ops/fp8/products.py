"""A linear layer's three products in E4M3, over the steps that a backend supplies.

Each row of an operand has a scale: a token of the input or of the gradient, an output of the weight. It is the least
power of two that brings the row within ±448, so rescaling rounds nothing again but what underflows.

The hardware sums along adjacent elements only, and a scale cannot vary along a sum. So the backward pass turns its
operands. The turned weight takes its largest scale. For the weight's gradient, the product of a token's two scales
falls short of the largest such product by a power of two, and each operand gives up half of that in range.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
ALIGNMENT = 16
"""Of a weight's two sizes."""
_TURNED_ALIGNMENT = 128


class Scaled(NamedTuple):
    """`values * scales[:, None]`. A row that holds an infinity or a NaN has the scale NaN. See also spans.py."""

    values: Tensor
    scales: Tensor
    floats: Tensor | None = None
    """The matrix before rounding, for adapters and biases."""
    powers: Tensor | None = None
    """A power of two, or zero, by which each column is still to be multiplied. Only the kernels take these."""

    @classmethod
    def empty(cls, like: Tensor, shape: Sequence[int], floats: Tensor | None = None) -> "Scaled":
        return cls(like.new_empty(shape, dtype=E4M3), like.new_empty(shape[0], dtype=torch.float32), floats)


class Steps(NamedTuple):
    round: Callable[..., None]
    """(up to three matrices, values, scales) fills the last two, with the matrices' rows one after another.

    Given (powers, plain) too, it rounds the matrices times the powers, and `plain` gets the scales without them.
    """
    turn_weights: Callable[[Sequence[Tensor], Tensor, Tensor, Tensor], None]
    """(such matrices, their scales, values, scales) fills the last two with their transpose, in the largest scale."""
    turn: Callable[[Tensor, Tensor, Tensor], None]
    """(source, factors, out) fills `out` with `(source * factors[:, None]).T`, and any further columns with zeros."""
    balance: Callable[[Tensor, Tensor, bool], Sequence[Tensor]]
    """(one side's scales, the other's, whether that is floats) to each side's factors, then its one scale."""
    multiply: Callable[[Tensor, Tensor, Tensor, Tensor, torch.dtype, Tensor | None], Tensor]
    """(a, b, a's scales, b's, dtype, bias) to `a @ b.T + bias`. Both have a scale for each row, or both just one."""
    multiply_exactly: Callable[[Tensor, Tensor, Tensor, Tensor, torch.dtype, Tensor | None], Tensor]
    """The same with a running sum in float32. Hopper's own keeps 13 bits and cuts off the rest, which shrinks a sum of
    like terms: early in training, a weight's gradient over 16,384 tokens lost up to 14%."""


def rounded(steps: Steps, x: Tensor | Scaled) -> Scaled:
    if isinstance(x, Scaled):
        return x
    steps.round([x], *(found := Scaled.empty(x, x.shape, x))[:2])
    return found


def stacked(steps: Steps, weights: Sequence[Tensor], powers: Tensor | None = None) -> tuple[Scaled, Tensor]:
    """The weights one below another, times their input's powers; and their scales without those."""
    found = Scaled.empty(weights[0], (sum([weight.shape[0] for weight in weights]), weights[0].shape[1]))
    folded = () if powers is None else (powers, torch.empty_like(found.scales))
    steps.round(weights, *found[:2], *folded)
    return found, folded[1] if folded else found.scales


def turned(steps: Steps, weights: Sequence[Tensor], scales: Tensor) -> Scaled:
    """The stack's transpose, for the input's gradient. `scales` are from the forward pass."""
    found = Scaled.empty(scales, (weights[0].shape[1], scales.shape[0]))
    steps.turn_weights(weights, scales, *found[:2])
    return found


def product(steps: Steps, a: Scaled, b: Scaled, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`a @ b.T + bias`, without a's powers."""
    return steps.multiply(a.values, b.values, a.scales, b.scales, dtype, bias)


def padded(tokens: int) -> int:
    return tokens + -tokens % _TURNED_ALIGNMENT


def grad_weight(steps: Steps, grad: Scaled, x: Scaled, dtype: torch.dtype) -> Tensor:
    """x is as the forward pass rounded it, but its values may be the floats that it was rounded from."""
    left, right, first, second = steps.balance(grad.scales, x.scales, x.values.dtype is not E4M3)
    a, b = [grad.values.new_empty((side.values.shape[1], padded(len(x.values)))) for side in (grad, x)]
    steps.turn(grad.values, left, a)
    steps.turn(x.values, right, b)
    if x.powers is not None:
        first, second = first.expand(len(a)).contiguous(), second * x.powers
    return steps.multiply_exactly(a, b, first, second, dtype, None)
