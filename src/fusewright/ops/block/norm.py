"""A block's norms. Their results are never kept: the backward kernel writes them again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.fp8.products import E4M3, Scaled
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

    def forward(
        self, x: Tensor, dtype: torch.dtype, copy: Tensor | None = None, rounds: bool = False
    ) -> tuple[Any, Tensor]:
        """The result and its statistics. `copy` gets x, so that a product can add to it in place.

        If it `rounds`, the result is `Scaled`, unless a row is too wide for one program.
        """
        rounds = rounds and x.shape[1] <= tuning.forward_tile(x.shape[1]).block
        options, scales = self.options(E4M3 if rounds else dtype), None
        if rounds:
            scales = x.new_empty(len(x), dtype=torch.float32)
        (y,), (stats,) = launchers.forward(options, x, None, None, self.weight, self.bias, False, copy, scales)
        return y if scales is None else Scaled(y, scales), stats

    def backward(
        self, x: Tensor, stats: Tensor, grad: Tensor, grads: Gradients, added: Tensor | None = None, again: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The gradient of x, plus `added`; and with `again` the result once more."""
        y = torch.empty_like(grad) if again and not self.center else None
        needs = True, False, False, grads.wants(self.weight), grads.wants(self.bias)
        found: Any = launchers.backward(
            self.options(grad.dtype), [grad] if added is None else [grad, added],
            (x, None, self.weight, self.bias, stats), needs, False, y,
        )  # fmt: skip
        grads.add(self.weight, found[3])
        grads.add(self.bias, found[4])
        return found[0], self.forward(x, grad.dtype)[0] if again and self.center else y
