"""A block's forward and backward passes, top to bottom. Each is a function from flat tensors to flat tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.block.branches import Attention, Mlp
from fusewright.ops.block.norm import Norm
from fusewright.ops.projection.tape import Gradients, Tape
from fusewright.runtime.replay import Tensors

RESULTS = ("y", "keys", "values")


class Part(NamedTuple):
    """`x + scale * after(branch(before(x)))`. Without a scale, it is the branch alone."""

    branch: Attention | Mlp
    before: Norm | None = None
    after: Norm | None = None
    scale: float | None = None


def forward(parts: Sequence[Part], keeps: str, given: Tensors) -> Tensors:
    """From "x": the RESULTS, and what it `keeps` for the backward pass: "all", "little" or "nothing"."""
    tape, x = Tape(given, keeps == "all"), given["x"]
    for part in parts:
        x = _forward(part, x, tape, is_read=True)
    tape.entries["y"] = x
    return {k: v for k, v in tape.entries.items() if k not in given and (keeps != "nothing" or k in RESULTS)}


def backward(parts: Sequence[Part], wanted: dict[int, int], given: Tensors) -> Tensors:
    """From "dy" and what was kept: "dx", and the gradients that are `wanted`, which names each by a parameter's `id`.

    If "x" is given, it makes the activations again.
    """
    tape, grads = Tape(given, keeps=True), Gradients(wanted)
    if (x := given.get("x")) is not None:
        tape.brief = {}
        for part in parts:
            x = _forward(part, x, tape, is_read=part is not parts[-1])
    dx = given["dy"]
    for part in reversed(parts):
        dx = _backward(part, dx, tape, grads)
    return {"dx": dx, **{wanted[key]: grad for key, grad in grads.found.items()}}


def _forward(part: Part, x: Any, tape: Tape, is_read: bool) -> Any:
    """A second pass, whose result nothing reads, stops once it has made what the backward pass needs."""
    branch, before, after, scale = part
    name, dtype, goes_on = branch.name, branch.dtype, is_read or after is not None
    is_plain_sum = is_read and scale == 1 and before and not after and x.dtype is dtype
    total = torch.empty_like(x) if is_plain_sum and not (branch.last.adapters or branch.last.in_fp8) else None
    if before:
        normed, stats = before.forward(x, dtype, total, rounds=branch.first.in_fp8 and not branch.first.adapters)
        tape.keep(name, "stats", stats)
    else:
        normed = x.to(dtype)
    tape.keep(name, "input", x if before else normed)
    inner = branch.forward(normed, tape, goes_on)
    del normed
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


def _backward(part: Part, dy: Tensor, tape: Tape, grads: Gradients) -> Tensor:
    branch, before, after, scale = part
    name, grad = branch.name, dy if scale in (None, 1) else dy * scale  # type: ignore[operator]
    if after:
        grad = after.backward(tape.take(name, "result"), tape.take(name, "result's stats"), grad, grads)[0]
    grad = branch.backward(grad.to(branch.dtype), tape, grads)
    x: Any = tape.take(name, "input")
    dx = branch.first.grad_input(grad, tape)
    if before:
        added = None if scale is None else dy
        dx, x = before.backward(x, tape.take(name, "stats"), dx, grads, added, branch.first.reads_input(grads))
    elif scale is not None:
        dx = dx + dy
    branch.first.grad_weight(grad, x, tape, grads)
    return dx
