"""Both passes of `routed_experts` with FP8 products. It keeps their rounded inputs, and the activation's slopes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.clamped.gating import Gating
from fusewright.ops.fp8 import gated
from fusewright.ops.fp8.kernels import STEPS
from fusewright.ops.fp8.products import Scaled, rounded
from fusewright.ops.moe import kernels
from fusewright.ops.moe.fp8_products import Sides, Tiles, native_outer_product, operand, outer_product, product
from fusewright.ops.moe.pipeline import is_transposed, op_of, zeros_like
from fusewright.ops.moe.routing import Routing, route
from fusewright.runtime.autograd import Tensors

Outer = Callable[[Sides, Tiles, torch.dtype], Tensor]


def _spread(tokens: Scaled, routing: Routing) -> Scaled:
    values = kernels.STEPS.spread(tokens.values.view(torch.int32), routing).view(tokens.values.dtype)
    return Scaled(values, tokens.scales[routing.choice // routing.place.shape[1]])


def _forward(gating: Gating, tensors: Sequence[Any], dry: bool) -> tuple[list[Tensor], list[Tensor]]:
    x, indices, weights, up, down, bias = tensors
    routing = route(indices, len(up))
    if dry:
        hidden, slopes = (Scaled.empty(x, (indices.numel(), width))[:2] for width in (down.shape[2], up.shape[1]))
        largest = [weights.new_empty(len(up)) for _ in range(2)]
        kept = [*Scaled.empty(x, x.shape)[:2], *hidden, torch.empty_like(hidden[1]), *slopes, *largest, *routing]
        return [x.new_empty(len(x), down.shape[1])], kept
    tiles, tokens, (matrix, of_up) = Tiles.of(routing), rounded(STEPS, x), operand(up)
    projected = product(_spread(tokens, routing), matrix, tiles, x.dtype)
    del matrix
    activation = kernels.in_fp8(gating, projected, bias, weights, routing)
    del projected
    matrix, of_down = operand(down)
    y = kernels.STEPS.combine(product(Scaled(*activation[:2]), matrix, tiles, x.dtype), routing)
    return [y], [tokens.values, tokens.scales, *activation, of_up, of_down, *routing]


def _save(inputs: Tensors, outputs: list[Tensor], extras: list[Tensor]) -> Tensors:
    _, _, weights, up, down, bias = inputs
    return weights, up, down, bias, extras[0] if up is not None and up.requires_grad else None, *extras[1:]


def _like(outer: Outer, weight: Tensor, sides: Sides, tiles: Tiles) -> Tensor:
    if is_transposed(weight):
        return outer(sides[::-1], tiles, weight.dtype).mT
    return outer(sides, tiles, weight.dtype)


def _backward(
    outer: Outer, gating: Gating, grad: Tensor, saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    weights, up, down, bias, x, x_scales, hidden, scales, unweighted, slopes, steepest, of_up, of_down, *parts = saved
    if dry:
        like = grad.new_empty(len(grad), up.shape[2]), None, weights, up, down, bias
        return [zeros_like(tensor) if needed else None for tensor, needed in zip(like, needs, strict=True)]  # type: ignore[arg-type]
    tiles, tokens = Tiles.of(routing := Routing(*parts)), rounded(STEPS, grad)
    upstream = product(_spread(tokens, routing), operand(down.mT, of_down)[0], tiles, grad.dtype)
    dprojected, dots = gated.backward_of_experts(
        gating.layout, upstream, Scaled(slopes, steepest), Scaled(hidden, unweighted), routing.ends[-1:]
    )
    del upstream
    ddown = (
        _like(outer, down, [(tokens, tiles.token), (Scaled(hidden, scales), tiles.row)], tiles) if needs[4] else None
    )
    del tokens
    dx, dup, dbias, side = None, None, None, (dprojected, tiles.row)
    if needs[0]:
        dx = kernels.STEPS.combine(product(dprojected, operand(up.mT, of_up)[0], tiles, grad.dtype), routing)
    if needs[3]:
        dup = _like(outer, up, [side, (Scaled(x, x_scales), tiles.token)], tiles)
    if needs[5]:
        ones = rounded(STEPS, grad.new_ones(len(grad), 16)), tiles.token
        dbias = outer([side, ones], tiles, grad.dtype)[..., 0].contiguous()
    return dx, None, dots[routing.place] if needs[2] else None, dup, ddown, dbias


in_triton = op_of("fp8_experts", _forward, partial(_backward, outer_product), _save)
in_native = op_of("fp8_experts_native", _forward, partial(_backward, native_outer_product), _save)
