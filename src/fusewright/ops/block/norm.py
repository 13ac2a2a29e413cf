"""A block's norms. The backward kernel reads the input and writes the result again, or reads the result in FP8."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.fp8.products import Scaled
from fusewright.ops.norm import launchers, tuning
from fusewright.ops.norm.reference import NormOptions
from fusewright.ops.projection.tape import Gradients


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    center: bool
    offset: float
    cast_before_weight: bool

    def options(self, dtype: torch.dtype) -> NormOptions:
        return NormOptions(self.eps, dtype, self.center, self.offset, self.cast_before_weight)

    def can_round(self, x: Tensor) -> bool:
        return x.shape[1] <= tuning.WIDEST_WHOLE

    def forward(self, x: Tensor, dtype: torch.dtype, copy: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The result and its statistics. `copy` gets x, so that a product can add to it in place."""
        (y,), (stats,) = launchers.forward(self.options(dtype), x, None, None, self.weight, self.bias, False, copy)
        return y, stats

    def rounded(self, x: Tensor, dtype: torch.dtype, copy: Tensor | None, with_floats: bool) -> tuple[Scaled, Tensor]:
        """The same in FP8. Without a bias, that can stand in for x in the backward pass.

        The weight's powers of two are then left to the product, or a small one would lose its column.
        """
        y = Scaled.empty(x, x.shape, x.new_empty(x.shape, dtype=dtype) if with_floats else None)
        weight, bias = self.weight, self.bias
        if weight is not None and bias is None:
            y = y._replace(powers=y.scales.new_empty(x.shape[1]))
        return y, launchers.forward(self.options(dtype), x, None, None, weight, bias, False, copy, y)[1][0]

    def backward(
        self, kept: Tensor | Scaled, stats: Tensor, grad: Tensor, grads: Gradients, added: Tensor | None = None,
        again: bool = False, rounds: bool = False,
    ) -> tuple[Tensor | Scaled, Tensor | None]:  # fmt: skip
        """From x or the rounded result: the gradient of x, plus `added`; and with `again` the result once more.

        If it `rounds` and can, the gradient comes in FP8 beside its floats.
        """
        rows = Scaled.empty(grad, grad.shape) if rounds and self.can_round(grad) else None
        x, scales = kept[:2] if isinstance(kept, Scaled) else (kept, None)
        y = torch.empty_like(grad) if again and self.bias is None else None
        needs = True, False, False, grads.wants(self.weight), grads.wants(self.bias)
        found: Any = launchers.backward(
            self.options(grad.dtype), [grad] if added is None else [grad, added],
            (x, None, self.weight, self.bias, stats), needs, False, y, scales, rows,
        )  # fmt: skip
        grads.add(self.weight, found[3])
        grads.add(self.bias, found[4])
        dx = rows._replace(floats=found[0]) if rows else found[0]
        return dx, self.forward(x, grad.dtype)[0] if again and y is None else y
