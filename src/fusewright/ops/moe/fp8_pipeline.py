"""Both passes of `routed_experts` with FP8 products. It keeps what pipeline.py keeps, and each expert's two scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.clamped.gating import Gating
from fusewright.ops.fp8.kernels import STEPS
from fusewright.ops.fp8.products import Scaled, rounded
from fusewright.ops.moe import kernels
from fusewright.ops.moe.fp8_products import Tiles, operand, outer_product, product
from fusewright.ops.moe.pipeline import is_transposed, op_of, zeros_like
from fusewright.ops.moe.routing import Routing, route
from fusewright.runtime.autograd import Tensors


def _spread(tokens: Scaled, routing: Routing) -> Scaled:
    values = kernels.STEPS.spread(tokens.values.view(torch.int32), routing).view(tokens.values.dtype)
    return Scaled(values, tokens.scales[routing.choice // routing.place.shape[1]])


def _forward(gating: Gating, tensors: Sequence[Any], dry: bool) -> tuple[list[Tensor], list[Tensor]]:
    x, indices, weights, up, down, bias = tensors
    routing = route(indices, len(up))
    if dry:
        largest = [weights.new_empty(len(up)) for _ in range(2)]
        return [x.new_empty(len(x), down.shape[1])], [x.new_empty(indices.numel(), up.shape[1]), *largest, *routing]
    tiles, (matrix, of_up) = Tiles.of(routing), operand(up)
    projected = product(_spread(rounded(STEPS, x), routing), matrix, tiles, x.dtype)
    del matrix
    matrix, of_down = operand(down)
    results = product(kernels.in_fp8(gating, projected, bias, weights, routing)[0], matrix, tiles, x.dtype)
    return [kernels.STEPS.combine(results, routing)], [projected, of_up, of_down, *routing]


def _like(weight: Tensor, sides: list[tuple[Scaled, Tensor]], tiles: Tiles) -> Tensor:
    if is_transposed(weight):
        return outer_product(sides[::-1], tiles, weight.dtype).mT
    return outer_product(sides, tiles, weight.dtype)


def _backward(gating: Gating, grad: Tensor, saved: Sequence[Any], needs: Sequence[bool], dry: bool) -> Tensors:
    x, _, weights, up, down, bias, projected, of_up, of_down, *parts = saved
    if dry:
        return [zeros_like(tensor) if needed else None for tensor, needed in zip(saved, needs, strict=False)]
    tiles, tokens = Tiles.of(routing := Routing(*parts)), rounded(STEPS, grad)
    upstream = product(_spread(tokens, routing), operand(down.mT, of_down)[0], tiles, x.dtype)
    hidden, dprojected, dweights = kernels.in_fp8(gating, projected, bias, weights, routing, upstream)
    del upstream
    ddown = _like(down, [(tokens, tiles.token), (hidden, tiles.row)], tiles) if needs[4] else None
    del tokens, hidden
    dx, dup, dbias, side = None, None, None, (dprojected, tiles.row)
    if needs[0]:
        dx = kernels.STEPS.combine(product(dprojected, operand(up.mT, of_up)[0], tiles, x.dtype), routing)
    if needs[3]:
        dup = _like(up, [side, (rounded(STEPS, x), tiles.token)], tiles)
    if needs[5]:
        ones = rounded(STEPS, x.new_ones(len(x), 16)), tiles.token
        dbias = outer_product([side, ones], tiles, x.dtype)[..., 0].contiguous()
    return dx, None, dweights if needs[2] else None, dup, ddown, dbias


routed_experts = op_of("fp8_experts", _forward, _backward)
