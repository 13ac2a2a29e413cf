"""What a residual branch computes between its norms. `first` reads the branch's input, and `last` gives its result.

`forward` gives the input of `last`. `backward` takes the gradient of the result, and gives that of `first`'s results.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.activation import kernels as activations
from fusewright.ops.activation.reference import GluOptions
from fusewright.ops.attention import intervals
from fusewright.ops.block import gated_products
from fusewright.ops.block.rotation import Rotation
from fusewright.ops.projection.description import Projection
from fusewright.ops.projection.products import Products
from fusewright.ops.projection.tape import Gradients, Tape


class Attention:
    """It keeps the joined projections, its own result, and each query's log-sum-exp."""

    def __init__(
        self, projections: Sequence[Projection], dtype: torch.dtype, rotation: Rotation, seen: intervals.Intervals,
        scale: float, caches: bool,
    ) -> None:  # fmt: skip
        """`projections` give q, k and v, from three or from one, and then the output."""
        self.first, self.last = Products(projections[:-1], dtype), Products(projections[-1:], dtype)
        self.rotation, self.seen, self.scale, self.caches = rotation, seen, scale, caches
        self.parameters = [tensor for norm in rotation.norms for tensor in norm[:2]]
        self.on_cudnn: Any = None
        """Chosen in the first pass, and the same in all."""

    def forward(self, x: Tensor, tape: Tape, is_read: bool) -> Tensor:
        q, k, v = heads = self.rotation.forward(joined := self.first.forward(x, tape))
        if self.on_cudnn is None:
            self.on_cudnn = self.seen.suit_cudnn(q)
        out, lse = intervals.forward(self.seen, q, k, v, self.scale, self.on_cudnn)
        tape.keep(self, "joined", joined)
        tape.keep(self, "out", out)
        tape.keep(self, "lse", lse)
        tape.lend(self, "heads", heads)
        if self.caches:
            tape.cached = k.detach(), v.detach()
        return out.flatten(1)

    def backward(self, grad: Tensor, tape: Tape, grads: Gradients) -> Tensor:
        joined, out, lse = (tape.take(self, name) for name in ("joined", "out", "lse"))
        dout = self.last.grad_input(grad, tape).view(out.shape)
        self.last.grad_weight(grad, out.flatten(1), tape, grads)
        again = self.rotation.split if self.rotation.works_in_place else self.rotation.forward
        q, k, v = tape.borrow(self, "heads") or again(joined)
        dq, dk, dv = intervals.backward(self.seen, q, k, v, self.scale, self.on_cudnn, out, lse, dout)
        del q, k, v, out, dout
        for total, more in zip((dk, dv), tape.cached, strict=False):
            if more is not None:
                total.add_(more)
        return self.rotation.backward(joined, dq, dk, dv, grads)


class Mlp:
    """`down(activation(gate) * up)`. It keeps only gate and up."""

    parameters = ()

    def __init__(self, projections: Sequence[Projection], dtype: torch.dtype, activation: str, native: bool) -> None:
        """`projections` give gate and up, from two or from one, and then the output."""
        self.first, self.last = Products(projections[:-1], dtype), Products(projections[-1:], dtype)
        self.options, self.is_native = GluOptions(activation), native

    def forward(self, x: Tensor, tape: Tape, is_read: bool) -> Any:
        if self.is_native and is_read and (found := gated_products.forward(self.options, self.first, x, tape)):
            parts, hidden = found
        else:
            parts = self.first.forward(x, tape)
            hidden = activations.forward(self.options, parts, None, False)[0][0] if is_read else None
        tape.keep(self, "parts", parts)
        return hidden

    def backward(self, grad: Tensor, tape: Tape, grads: Gradients) -> Tensor:
        parts = tape.take(self, "parts")
        hidden = parts.new_empty((parts.shape[0], parts.shape[1] // 2)) if self.last.reads_input(grads) else None
        dparts: Any = gated_products.backward(self.options, self.last, grad, parts, hidden, tape, self.is_native)
        if dparts is None:
            dhidden = [self.last.grad_input(grad, tape)]
            dparts = activations.backward(self.options, dhidden, (parts, None), (True, False), False, hidden)[0]
            del dhidden
        del parts
        self.last.grad_weight(grad, hidden, tape, grads)
        return dparts  # type: ignore[no-any-return]
