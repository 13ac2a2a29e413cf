"""Gives the linear layers that read one input, such as q, k and v, one autograd node.

Their input gradients are then summed inside the products instead of by separate passes over memory, and the host has a
dozen fewer nodes to run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.hf.recipe import asks_for_fp8, has_global_hooks, is_plain, linear_parameters
from fusewright.ops.common import add_product_, autocast_operands
from fusewright.ops.fp8.choice import why_unrounded
from fusewright.runtime.device import autocast_dtype
from fusewright.runtime.dispatch import under_transform


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        # With a bias the result is a view, which autograd would not let the caller write to.
        return tuple(
            [F.linear(x, w) if b is None else F.linear(x, w, b).detach() for w, b in zip(weights, biases, strict=True)]
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        needs = ctx.needs_input_grad
        rows = None if x is None else x.flatten(0, -2)
        dx, shape = None, None
        results: list[Tensor | None] = [None] * len(needs)
        for index, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            if grad is None:
                continue
            shape, grad = grad.shape[:-1], grad.flatten(0, -2)
            dx = torch.mm(grad, weight) if dx is None else add_product_(dx, grad, weight)
            if rows is not None and needs[2 * index + 1]:
                results[2 * index + 1] = torch.mm(grad.t(), rows)
            if needs[2 * index + 2]:
                results[2 * index + 2] = grad.sum(0)
        if dx is not None and shape is not None:
            results[0] = dx.unflatten(0, shape)
        return tuple(results)


def _state(x: Tensor) -> tuple[Any, ...]:
    """What a linear layer's result depends on, beside which tensor it is given."""
    return x._version, torch.is_grad_enabled(), autocast_dtype(x)


def _serve(x: Tensor, state: tuple[Any, ...], ready: list[Tensor], child: nn.Module, input: Tensor) -> Tensor:
    if input is x and ready and _state(x) == state:
        return ready.pop()
    return nn.Linear.forward(child, input)  # type: ignore[arg-type]


def run_joined(children: Sequence[Any], x: Any, call: Callable[[], Any]) -> Any:
    """Runs `call`, during which each child answers `x` with its part of the joint result."""
    if torch.compiler.is_compiling():
        return call()
    if not (torch.is_grad_enabled() and is_plain(x) and x.requires_grad and all(map(linear_parameters, children))):
        return call()
    children = [child for child in children if not asks_for_fp8(child) or why_unrounded(x, *child.weight.shape)]
    if len(children) < 2 or x.dim() < 2 or under_transform() or has_global_hooks():
        return call()
    own = [child.__dict__.get("forward") for child in children]
    parameters = [tensor for child in children for tensor in (child.weight, child.bias)]
    try:
        # Popped one by one, so that nothing here keeps a result alive after the module has dropped it.
        results = list(_Projections.apply(*autocast_operands(x, *parameters)))
        state = _state(x)
        for child in reversed(children):
            child.__dict__["forward"] = partial(_serve, x, state, [results.pop()], child)
        return call()
    finally:
        for child, forward in zip(children, own, strict=True):
            child.__dict__.pop("forward", None)
            child.__dict__.update({"forward": forward} if forward else {})
