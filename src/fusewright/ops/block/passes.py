"""A block's forward and backward passes, top to bottom. Each is a function from flat tensors to flat tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.block.branches import Attention, Mlp
from fusewright.ops.block.norm import Norm
from fusewright.ops.fp8.products import Scaled
from fusewright.ops.projection.fp8_products import Fp8Products
from fusewright.ops.projection.tape import Gradients, Tape
from fusewright.ops.tiles import tiles_of
from fusewright.runtime.replay import Tensors

RESULTS = ("y", "keys", "values")


class Part(NamedTuple):
    """`x + scale * after(branch(before(x)))`. Without a scale, it is the branch alone."""

    branch: Attention | Mlp
    before: Norm | None = None
    after: Norm | None = None
    scale: float | None = None

    @property
    def reads_rounded_gradient(self) -> bool:
        """Whether its result's gradient goes straight into an FP8 product."""
        return self.branch.last.in_fp8 and not self.after and self.scale in (None, 1)


def forward(parts: Sequence[Part], keeps: str, given: Tensors) -> Tensors:
    """From "x": the RESULTS, and what it `keeps` for the backward pass: "all", "little" or "nothing"."""
    tape, x = Tape(given, keeps == "all"), given["x"]
    for part in parts:
        tiles = [] if tape.keeps else _tiles(part, len(x))
        x = _forward_in_tiles(part, x, tape, tiles) if tiles else _forward(part, x, tape, is_read=True)
    tape.entries["y"] = x
    return {k: v for k, v in tape.entries.items() if k not in given and (keeps != "nothing" or k in RESULTS)}


def backward(parts: Sequence[Part], wanted: dict[int, int], given: Tensors) -> Tensors:
    """From "dy" and what was kept: "dx", and the gradients that are `wanted`, which names each by a parameter's `id`.

    If "x" is given, it makes the activations again.
    """
    tape, grads = Tape(given, keeps=True), Gradients(wanted)
    dx: Any = given["dy"]
    if (x := given.get("x")) is not None:
        tape.brief, last, tiles = {}, parts[-1], _tiles(parts[-1], len(x))
        parts = parts[:-1] if tiles else parts
        for part in parts:
            x = _forward(part, x, tape, is_read=part is not last)
        if tiles:
            dx = _backward_in_tiles(last, x, dx, tape, grads, tiles)
        del x
    for index, part in reversed(list(enumerate(parts))):
        dx = _backward(part, dx, tape, grads, rounds=index > 0 and parts[index - 1].reads_rounded_gradient)
    return {"dx": dx, **{wanted[key]: grad for key, grad in grads.found.items()}}


def _forward(part: Part, x: Any, tape: Tape, is_read: bool) -> Any:
    """A second pass, whose result nothing reads, stops once it has made what the backward pass needs."""
    branch, before, after, scale = part
    name, dtype, goes_on = branch.name, branch.dtype, is_read or after is not None
    is_plain_sum = is_read and scale == 1 and before and not after and x.dtype is dtype
    total = torch.empty_like(x) if is_plain_sum and not (branch.last.adapters or branch.last.in_fp8) else None
    inner = branch.forward(_operand(part, x, total, tape), tape, goes_on)
    if not goes_on:
        return None
    y = branch.last.forward(inner, tape, onto=total)
    del inner
    if after:
        tape.keep(name, "result", y)
        y, stats = after.forward(y, x.dtype)
        tape.keep(name, "result's stats", stats)
    if total is not None or scale is None or not is_read:
        return y
    return torch.add(x, y, alpha=scale, out=y if y.dtype is x.dtype else None)


def _operand(part: Part, x: Tensor, total: Tensor | None, tape: Tape) -> Any:
    """Of the first product. The tape keeps it in FP8, or else keeps the floats that it is made from."""
    branch, before, first = part.branch, part.before, part.branch.first
    operand: Any
    if before is None:
        if isinstance(first, Fp8Products) and not first.adapters:
            return first.keep(x.to(branch.dtype), tape)
        tape.keep(branch.name, "input", operand := x.to(branch.dtype))
        return operand
    if isinstance(first, Fp8Products) and before.can_round(x):
        operand, stats = before.rounded(x, branch.dtype, total, with_floats=bool(first.adapters))
    else:
        operand, stats = before.forward(x, branch.dtype, total)
    if isinstance(first, Fp8Products) and isinstance(operand, Scaled) and before.bias is None:
        first.keep(operand, tape)
    else:
        tape.keep(branch.name, "input", x)
    tape.keep(branch.name, "stats", stats)
    return operand


def _gradient(part: Part, dy: Any, tape: Tape, grads: Gradients) -> Any:
    """Of the last product's result."""
    branch, _, after, scale = part
    grad = dy if scale in (None, 1) else dy * scale
    if after:
        result, stats = tape.take(branch.name, "result"), tape.take(branch.name, "result's stats")
        grad = after.backward(result, stats, grad, grads, rounds=branch.last.in_fp8)[0]
    if not isinstance(grad, Scaled):
        return grad.to(branch.dtype)
    return grad._replace(floats=grad.floats.to(branch.dtype) if branch.last.reads_float_gradient else None)  # type: ignore[union-attr]


def _backward(part: Part, dy: Any, tape: Tape, grads: Gradients, rounds: bool = False) -> Any:
    """If it `rounds`, a norm gives the gradient in FP8 too, for the part before."""
    branch, before, _, scale = part
    name, grad = branch.name, branch.backward(_gradient(part, dy, tape, grads), tape, grads)
    dy = dy.floats if isinstance(dy, Scaled) else dy
    first, x = branch.first, tape.entries.pop((name, "input"), None)
    dx: Any = first.grad_input(grad, tape)
    if before:
        kept: Any
        if x is None and isinstance(first, Fp8Products):
            kept, again = first.operand(tape), first.adapters_read_input(grads)
        else:
            kept, again = x, first.reads_input(grads)
        dx, x = before.backward(kept, tape.take(name, "stats"), dx, grads, None if scale is None else dy, again, rounds)
        del kept
    elif scale is not None:
        dx = dx + dy
    first.grad_weight(grad, x, tape, grads)
    return dx


def _tiles(part: Part, tokens: int) -> list[slice]:
    return tiles_of(tokens, part.branch.first.width) if type(part.branch) is Mlp else []


def _forward_in_tiles(part: Part, x: Tensor, tape: Tape, tiles: list[slice]) -> Tensor:
    y = None
    for index, rows in enumerate(tiles):
        result = _forward(part, x[rows], own := Tape({}, keeps=False), is_read=True)
        y = result.new_empty((len(x), result.shape[1])) if y is None else y
        y[rows] = result
        tape.entries.update({(index, key): value for key, value in own.entries.items()})
    return y  # type: ignore[return-value]


def _backward_in_tiles(part: Part, x: Any, dy: Tensor, tape: Tape, grads: Gradients, tiles: list[slice]) -> Tensor:
    """Each tile's activations are made again just before they are read. The parameters' sums are in float32."""
    dx, sums, dtypes = torch.empty_like(x), dict[int, Tensor](), {}
    for index, rows in enumerate(tiles):
        kept = {key[1]: value for key, value in tape.entries.items() if type(key) is tuple and key[0] == index}
        own, shares = Tape(kept, keeps=True), Gradients(grads.wanted)
        _forward(part, x[rows], own, is_read=False)
        dx[rows] = _backward(part, dy[rows], own, shares)
        for key, share in shares.found.items():
            sums[key], dtypes[key] = sums[key].add_(share) if key in sums else share.float(), share.dtype
    grads.found |= {key: total.to(dtypes[key]) for key, total in sums.items()}
    return dx
