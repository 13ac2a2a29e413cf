"""`Products` in FP8. A matrix comes as floats, or as the rows that the kernel which made it has rounded."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.fp8 import products
from fusewright.ops.fp8.kernels import STEPS
from fusewright.ops.fp8.products import Scaled
from fusewright.ops.projection.products import Products
from fusewright.ops.projection.tape import Gradients, Tape


class Fp8Products(Products):
    """Each pass rounds the weights anew, so no copy can be stale. Adapters multiply in 16 bits."""

    in_fp8 = True

    def _weights(self, like: Tensor) -> list[Tensor]:
        return [projection.floats(like, self.dtype) for projection in self.projections]

    def keep(self, x: Tensor | Scaled, tape: Tape) -> Scaled:
        """Rounds the input, and keeps that for `grad_weight`."""
        x = products.rounded(STEPS, x)
        for name, tensor in (("values", x.values), ("scales", x.scales), ("powers", x.powers)):
            if tensor is not None:
                tape.keep(self.name, name, tensor)
        return x

    def operand(self, tape: Tape) -> Scaled:
        entries, name = tape.entries, self.name
        return Scaled(entries[name, "values"], entries[name, "scales"], None, entries.get((name, "powers")))

    def forward_operands(self, given: Tensor | Scaled, tape: Tape) -> tuple[Scaled, Scaled]:
        """A second pass may stop short of this product, so a checkpoint keeps the scales that only it finds."""
        x = products.rounded(STEPS, given)
        if tape.keeps or x is not given:
            tape.entries[self.name, "scales"] = x.scales
        matrix, tape.entries[self.name, "weights' scales"] = products.stacked(STEPS, self._weights(x.scales), x.powers)
        return x, matrix

    def backward_operands(self, grad: Tensor | Scaled, tape: Tape) -> tuple[Scaled, Scaled]:
        rows: Any = products.rounded(STEPS, grad)
        tape.entries[self.name, "grad"], scales = rows, tape.take(self.name, "weights' scales")
        return rows, products.turned(STEPS, self._weights(scales), scales)

    def _grad_weight(self, grad: Scaled, x: Scaled, dtype: torch.dtype, tape: Tape) -> Tensor:
        return products.grad_weight(STEPS, grad, x, dtype)

    def forward(self, x: Any, tape: Tape, onto: Tensor | None = None) -> Tensor:
        x, matrix = self.forward_operands(x, tape)
        out = products.product(STEPS, x, matrix, self.dtype, self._bias(x.scales) if self.has_bias else None)
        del matrix
        self.lower(x.floats, tape)
        for adapters in self.adapters:
            adapters.write_results(tape.entries[adapters.name, "low"], out, adds=True)
        return out

    def grad_input(self, grad: Any, tape: Tape) -> Tensor:
        rows: Any
        rows, matrix = self.backward_operands(grad, tape)
        dx = products.product(STEPS, rows, matrix, self.dtype)
        del matrix
        for adapters in self.adapters:
            dlow = tape.entries[adapters.name, "dlow"] = adapters.dlow(rows.floats)
            adapters.grad_input(dlow, tape.entries.get((adapters.name, "seeds")), onto=dx)
        return dx

    def grad_weight(self, grad: Any, x: Any, tape: Tape, grads: Gradients) -> None:
        """x is in floats. Where the operand was kept, only adapters read it."""
        rows: Any = tape.take(self.name, "grad")
        values, powers = tape.entries.pop((self.name, "values"), x), tape.entries.pop((self.name, "powers"), None)
        self._grad_others(rows.floats, x, tape, grads)
        weights: list[Any] = [projection.weight.matrix for projection in self.projections]
        if wanted := list(filter(grads.wants, weights)):
            operand = Scaled(values, tape.take(self.name, "scales"), None, powers)
            joined = self._grad_weight(rows, operand, wanted[0].dtype, tape)
            for weight, part in zip(weights, self._split(joined, 0), strict=True):
                grads.add(weight, part if len(wanted) == len(weights) else part.clone())
