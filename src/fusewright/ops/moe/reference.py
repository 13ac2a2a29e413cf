"""The torch backend of `routed_experts`: a loop over the experts, for which the host waits to learn their sizes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusewright.ops.clamped.gating import Gating, gated, gated_with_gradient
from fusewright.ops.moe.pipeline import Steps, experts_op
from fusewright.ops.moe.routing import Routing


def _spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    stops = ends.tolist()
    return (
        (e, slice(start, stop)) for e, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)) if start < stop
    )


def _product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    out = rows.new_zeros(rows.shape[0], weight.shape[2])
    for expert, span in _spans(ends):
        torch.mm(rows[span], weight[expert], out=out[span])
    return out


def _outer_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    out = left.new_zeros(ends.shape[0], left.shape[1], right.shape[1])
    for expert, span in _spans(ends):
        torch.mm(left[span].t(), right[span], out=out[expert])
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


routed_experts = experts_op(
    "routed_experts_torch", Steps(_product, _outer_product, _activate, _differentiate, _spread, _combine)
)
