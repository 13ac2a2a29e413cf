"""A block's forward and backward passes, top to bottom, and the one autograd node that runs them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.block.batch import Batch
from fusewright.ops.block.branches import Attention, Mlp
from fusewright.ops.block.norm import Norm
from fusewright.ops.block.row_kernels import take
from fusewright.ops.common import without_autocast
from fusewright.ops.projection.tape import Gradients, Tape
from fusewright.runtime.autograd import direct_apply, forbid_second_derivative


class Part(NamedTuple):
    """`x + scale * after(branch(before(x)))`. Without a scale, it is the branch alone."""

    branch: Attention | Mlp
    before: Norm | None = None
    after: Norm | None = None
    scale: float | None = None

    @property
    def parameters(self) -> list[Tensor | None]:
        branch, tensors = self.branch, list(self.branch.parameters)
        for projection in (*branch.first.projections, *branch.last.projections):
            tensors += projection.parameters
        for norm in (self.before, self.after):
            tensors += () if norm is None else norm[:2]
        return tensors


def forward(part: Part, x: Tensor, tape: Tape, is_read: bool) -> Any:
    """A second pass, whose result nothing reads, stops once it has made what the backward pass needs."""
    branch, before, after, scale = part
    dtype, goes_on = branch.first.dtype, is_read or after is not None
    adds_inside = is_read and scale == 1 and before and not after and x.dtype is dtype and not branch.last.adapters
    total = torch.empty_like(x) if adds_inside else None
    if before:
        normed, stats = before.forward(x, dtype, total)
        tape.keep(branch, "stats", stats)
    else:
        normed = x.to(dtype)
    tape.keep(branch, "input", x if before else normed)
    inner = branch.forward(normed, tape, goes_on)
    del normed
    if not goes_on:
        return None
    y = branch.last.forward(inner, tape, onto=total)
    del inner
    if after:
        tape.keep(branch, "result", y)
        y, stats = after.forward(y, x.dtype)
        tape.keep(branch, "result's stats", stats)
    if adds_inside or scale is None or not is_read:
        return y
    return torch.add(x, y, alpha=scale, out=y if y.dtype is x.dtype else None)


def backward(part: Part, dy: Tensor, tape: Tape, grads: Gradients) -> Tensor:
    branch, before, after, scale = part
    grad = dy if scale in (None, 1) else dy * scale  # type: ignore[operator]
    if after:
        grad = after.backward(tape.take(branch, "result"), tape.take(branch, "result's stats"), grad, grads)[0]
    grad = branch.backward(grad.to(branch.first.dtype), tape, grads)
    x: Any = tape.take(branch, "input")
    dx = branch.first.grad_input(grad, tape)
    if before:
        added = None if scale is None else dy
        dx, x = before.backward(x, tape.take(branch, "stats"), dx, grads, added, branch.first.reads_input(grads))
    elif scale is not None:
        dx = dx + dy
    branch.first.grad_weight(grad, x, tape, grads)
    return dx


def _flat(x: Tensor, batch: Batch | None) -> Tensor:
    x = x.contiguous()
    return x.view(-1, x.shape[-1]) if batch is None or batch.order is None else take(x, batch.order)


def _padded(x: Tensor, batch: Batch | None, shape: Sequence[int]) -> Tensor:
    """Detached, since autograd lets no caller write to a view that a function returns."""
    x = x if batch is None or batch.order is None else take(x, batch.places)
    return x.view(*shape[:-1], x.shape[1]).detach()


def _whole_forward(parts: Sequence[Part], x: Tensor, tape: Tape, is_read: bool = True) -> Tensor:
    for part in parts:
        x = forward(part, x, tape, is_read or part is not parts[-1])
    return x


class FusedBlock(torch.autograd.Function):
    """It keeps each part's activations or, if it `recomputes`, only its flat input and the tape's small entries."""

    @staticmethod
    def forward(
        ctx: Any, parts: Sequence[Part], batch: Batch | None, recomputes: bool, x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        tape, rows = Tape(keeps=not recomputes), _flat(x, batch)
        y = _padded(_whole_forward(parts, rows, tape), batch, x.shape)
        ctx.set_materialize_grads(False)
        ctx.call = parts, batch, x.shape, y.dtype, list(tape.small), list(tape.activations), list(map(id, parameters))
        # The parameters are read from `parts`. Saving them lets autograd refuse one that has been written to.
        ctx.save_for_backward(
            rows if recomputes else None, *tape.small.values(), *tape.activations.values(), *parameters
        )
        return y, *tape.cached

    @staticmethod
    def backward(ctx: Any, dy: Any, *dcached: Any) -> tuple[Tensor | None, ...]:
        forbid_second_derivative("a fused layer")
        (parts, batch, shape, dtype, small, activations, identities), (rows, *saved) = ctx.call, ctx.saved_tensors
        dy = saved[0].new_zeros(shape, dtype=dtype) if dy is None else dy
        tape = Tape(keeps=True, small=dict(zip(small, saved, strict=False)))
        tape.activations = dict(zip(activations, saved[len(small) :], strict=False))
        grads = Gradients({key for key, wanted in zip(identities, ctx.needs_input_grad[4:], strict=True) if wanted})
        del saved
        with without_autocast(dy):
            if rows is not None:
                tape.brief = {}
                _whole_forward(parts, rows, tape, is_read=False)
            tape.cached, dx = dcached, _flat(dy, batch)
            for part in reversed(parts):
                dx = backward(part, dx, tape, grads)
        return None, None, None, _padded(dx, batch, shape), *map(grads.found.get, identities)


_apply = direct_apply(FusedBlock)


def run(parts: Sequence[Part], x: Tensor, batch: Batch | None = None, recomputes: bool = False) -> tuple[Tensor, ...]:
    """The result in the shape of x. If attention `caches`, its flat keys and values follow."""
    with without_autocast(x):
        if torch.is_grad_enabled():
            parameters = {id(tensor): tensor for part in parts for tensor in part.parameters if tensor is not None}
            if x.requires_grad or any([tensor.requires_grad for tensor in parameters.values()]):
                return _apply(parts, batch, recomputes, x, *parameters.values())  # type: ignore[no-any-return]
        tape = Tape(keeps=False)
        return _padded(_whole_forward(parts, _flat(x, batch), tape), batch, x.shape), *tape.cached
