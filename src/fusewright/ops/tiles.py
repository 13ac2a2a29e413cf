"""When a checkpointed feed-forward part goes a tile of tokens at a time, and that walk for a function of autograd's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype
from fusewright.ops.head.chunks import even_parts
from fusewright.runtime.autograd import forbid_second_derivative

MOST_ELEMENTS = 2**28
"""Of gate and up in one tile. Tiles begin at over twice as many."""


def tiles_of(tokens: int, width: int) -> list[slice]:
    """None if the tokens are better taken together."""
    if tokens * width <= 2 * MOST_ELEMENTS:
        return []
    size = even_parts(tokens, max(1, MOST_ELEMENTS // width))
    return [slice(top, top + size) for top in range(0, tokens, size)]


class InTiles(torch.autograd.Function):
    """`function(*tensors)`, of which the first `count` have a row for each token. It keeps only those.

    The other tensors' gradients are summed in float32.
    """

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], tiles: list[slice], count: int, *tensors: Any) -> Tensor:
        ctx.call = function, tiles, count
        ctx.save_for_backward(*tensors)
        return torch.cat([function(*(x[rows] for x in tensors[:count]), *tensors[count:]) for rows in tiles])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        forbid_second_derivative("a checkpointed layer's tiles", "")
        (function, tiles, count), tensors, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[3:]
        totals = {
            place: torch.zeros_like(x, dtype=None if place < count else compute_dtype(x.dtype))
            for place, x in enumerate(tensors)
            if needs[place]
        }
        for rows in tiles:
            inputs = [x[rows] if place < count else x for place, x in enumerate(tensors)]
            for place in totals:
                inputs[place] = inputs[place].detach().requires_grad_()
            with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
                found = torch.autograd.grad(function(*inputs), [inputs[place] for place in totals], grad[rows])
            for (place, total), share in zip(totals.items(), found, strict=True):
                (total[rows] if place < count else total).add_(share)
        return None, None, None, *[totals[p].to(x.dtype) if needs[p] else None for p, x in enumerate(tensors)]
