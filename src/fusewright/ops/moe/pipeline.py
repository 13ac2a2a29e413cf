"""Both passes of `routed_experts`, over the steps that a backend supplies.

Each choice's weight multiplies the activation, and not the expert's result. So the backward pass needs only the first
product's result: it gathers the input and applies the activation again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.clamped.gating import Gating
from fusewright.ops.common import compute_dtype
from fusewright.ops.moe.routing import Routing, route
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.dispatch import under_transform


class Steps(NamedTuple):
    """Rows are sorted by expert. Those after the last expert's may hold anything, and must reach no result."""

    product: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(`[rows, k]`, `[experts, k, n]`, ends) to `[rows, n]`."""
    outer_product: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(`[rows, m]`, `[rows, n]`, ends) to `[experts, m, n]`, with zeros for an expert that has no rows."""
    activate: Callable[[Gating, Tensor, Tensor | None, Tensor, Routing], Tensor]
    """(gating, projected, bias, weights, routing) to the weighted activation."""
    differentiate: Callable[[Gating, Tensor, Tensor | None, Tensor, Routing, Tensor], tuple[Tensor, Tensor, Tensor]]
    """The same, then that result's gradient, which it may overwrite: to the result again, and the gradients of
    `projected` and `weights`."""
    spread: Callable[[Tensor, Routing], Tensor]
    """From tokens to a row for each of their choices."""
    combine: Callable[[Tensor, Routing], Tensor]
    """From those rows to each token's sum."""


def _like(steps: Steps, weight: Tensor, grad: Tensor, inputs: Tensor, ends: Tensor) -> Tensor:
    """The gradient of `[experts, out, in]`, laid out as the weight is, so that autograd need not copy it."""
    if is_transposed(weight):
        return steps.outer_product(inputs, grad, ends).mT
    return steps.outer_product(grad, inputs, ends)


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(2) != 1 and weight.stride(1) == 1


def zeros_like(tensor: Tensor) -> Tensor:
    transposed = tensor.dim() == 3 and is_transposed(tensor)
    return tensor.new_zeros(tensor.mT.shape).mT if transposed else tensor.new_zeros(tensor.shape)


def _forward(steps: Steps, gating: Gating, tensors: Sequence[Any], dry: bool) -> tuple[list[Tensor], list[Tensor]]:
    x, indices, weights, up, down, bias = tensors
    routing = route(indices, up.shape[0])
    if dry or x.is_meta or not indices.numel():
        return [x.new_zeros(x.shape[0], down.shape[1])], [x.new_empty(indices.numel(), up.shape[1]), *routing]
    projected = steps.product(steps.spread(x, routing), up.mT, routing.ends)
    results = steps.product(steps.activate(gating, projected, bias, weights, routing), down.mT, routing.ends)
    return [steps.combine(results, routing)], [projected, *routing]


def _backward(
    steps: Steps, gating: Gating, grad: Tensor, saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    x, _, weights, up, down, bias, projected, *parts = saved
    if dry or x.is_meta or not weights.numel():
        return [zeros_like(tensor) if needed else None for tensor, needed in zip(saved, needs, strict=False)]
    routing = Routing(*parts)
    rows, ends = steps.spread(grad, routing), routing.ends
    upstream = steps.product(rows, down, ends)
    hidden, dprojected, dweights = steps.differentiate(gating, projected, bias, weights, routing, upstream)
    ddown = _like(steps, down, rows, hidden, ends) if needs[4] else None
    del rows, upstream, hidden
    dx = steps.combine(steps.product(dprojected, up, ends), routing) if needs[0] else None
    dup = _like(steps, up, dprojected, steps.spread(x, routing), ends) if needs[3] else None
    dbias = None
    if needs[5]:  # a product with ones sums each expert's rows, with no atomics
        dbias = steps.outer_product(dprojected, x.new_ones(len(projected), 16), ends)[..., 0].contiguous()
    return dx, None, dweights.to(weights.dtype) if needs[2] else None, dup, ddown, dbias


def experts_op(name: str, steps: Steps) -> Callable[..., Tensor]:
    return op_of(
        name, partial(_forward, steps), partial(_backward, steps), lambda inputs, _, extras: (*inputs, *extras)
    )


def op_of(
    name: str, forward: Callable[..., Any], backward: Callable[..., Tensors], save: Callable[..., Any]
) -> Callable[..., Tensor]:
    """Builds `op(gating, x, indices, weights, up_weight, down_weight, up_bias, down_bias)`."""
    op = differentiable(
        name,
        inputs=6,
        options=Gating,
        forward=lambda gating, *tensors, dry: forward(gating, tensors, dry),
        save=save,
        backward=lambda gating, grads, saved, needs, dry: backward(gating, grads[0], saved, needs, dry),
        second_derivative=" Leave the experts to the model's own code: patch(experts=False).",
    )

    def run(gating: Gating, x: Tensor, indices: Tensor, weights: Tensor, *parameters: Any) -> Tensor:
        if under_transform():
            raise NotImplementedError("routed_experts supports neither torch.func, forward mode nor torch.jit.trace")
        up, down, up_bias, down_bias = parameters
        weights = weights.to(compute_dtype(x.dtype)).contiguous()
        (y,) = op(gating, x, indices, weights, up, down, up_bias)
        if down_bias is None:
            return y
        experts = up.shape[0]
        shares = weights.new_zeros(x.shape[0], experts + 1).scatter_add(1, indices.clamp(0, experts), weights)
        if torch.compiler.is_compiling():  # Inductor 2.11 can fail to pad an addmm whose addend has a symbolic shape
            return y + shares[:, :experts].to(x.dtype) @ down_bias
        return torch.addmm(y, shares[:, :experts].to(x.dtype), down_bias)

    return run
