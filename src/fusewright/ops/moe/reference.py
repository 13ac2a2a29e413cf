"""The torch backend of `routed_experts`: a loop over the experts, for which the host waits to learn their sizes."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from fusewright.ops.clamped.gating import Gating, gated, gated_with_gradient
from fusewright.ops.fp8 import reference as fp8
from fusewright.ops.moe.pipeline import Steps, experts_op
from fusewright.ops.moe.routing import Routing


def _sizes(ends: Tensor, rows: int) -> list[int]:
    """Each expert's rows, then the dropped ones."""
    return [stop - start for start, stop in pairwise([0, *ends.tolist(), rows])]


def _product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    (*sizes, dropped), start = _sizes(ends, rows.shape[0]), 0
    out = rows.new_empty(rows.shape[0], weight.shape[2])
    for expert, size in enumerate(sizes):
        if size:
            torch.mm(rows[start : start + size], weight[expert], out=out[start : start + size])
            start += size
    if dropped:
        out[start:].zero_()
    return out


def _outer_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    out, sizes = left.new_empty(ends.shape[0], left.shape[1], right.shape[1]), _sizes(ends, left.shape[0])
    for total, a, b in zip(out, left.split(sizes), right.split(sizes), strict=False):
        torch.mm(a.t(), b, out=total) if len(a) else total.zero_()
    return out


def _widened(projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The activation's input, and each row's weight."""
    wide = projected.to(weights.dtype)
    wide = wide if bias is None else wide + bias[routing.expert.clamp(max=bias.shape[0] - 1)]
    return wide, weights.view(-1)[routing.choice, None]


def _activate(gating: Gating, projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing) -> Tensor:
    wide, weight = _widened(projected, bias, weights, routing)
    return gated(gating, wide).mul_(weight).to(projected.dtype)


def _differentiate(
    gating: Gating, projected: Tensor, bias: Tensor | None, weights: Tensor, routing: Routing, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    wide, weight = _widened(projected, bias, weights, routing)
    hidden, dwide = gated_with_gradient(gating, wide, upstream * weight)
    dweights = torch.empty_like(weights)
    dweights.view(-1)[routing.choice] = (hidden * upstream).sum(1)
    return hidden.mul_(weight).to(projected.dtype), dwide.to(projected.dtype), dweights


def _spread(tokens: Tensor, routing: Routing) -> Tensor:
    return tokens.index_select(0, routing.choice // routing.place.shape[1])


def _combine(rows: Tensor, routing: Routing) -> Tensor:
    return rows.index_select(0, routing.place.view(-1)).unflatten(0, routing.place.shape).sum(1)


def _of_rounded(multiply: Callable[..., Tensor], first: Tensor, second: Tensor, ends: Tensor) -> Tensor:
    return multiply(fp8.as_rounded(first), fp8.as_rounded(second), ends)


_STEPS = Steps(_product, _outer_product, _activate, _differentiate, _spread, _combine)
routed_experts = experts_op("routed_experts_torch", _STEPS)
emulated = experts_op(
    "fp8_experts_torch",
    _STEPS._replace(product=partial(_of_rounded, _product), outer_product=partial(_of_rounded, _outer_product)),
)
