"""Wraps an op that has no gradient.

`torch.compile` sees one opaque operator, which chooses its backend when it runs. So the choice may depend on the token
count without that count entering the graph.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusewright.runtime.autograd import schema_of
from fusewright.runtime.dispatch import Op, forced_backend, trace_constant, use_backend

_DEFINITIONS: dict[str, tuple[Op, int, Any, Callable[..., list[Tensor]]]] = {}
_NO_GRADIENT = "int8 ops are for inference, and have no gradient. Detach their inputs, or run under torch.no_grad()."


def _refuse(grad: Tensor, source: Tensor) -> Tensor:
    raise NotImplementedError(_NO_GRADIENT)


@cache
def _define_refusal() -> None:
    op = torch.library.custom_op("fusewright::refuse_gradient", _refuse, mutates_args=())
    op.register_fake(lambda grad, source: torch.empty_like(source))


@cache
def _define_op(name: str) -> None:
    op, inputs, options, allocate = _DEFINITIONS[name]

    def run(*args: Any) -> list[Tensor]:
        with use_backend(args[-1]):
            return [result.contiguous() for result in op(options(*args[inputs:-1]), *args[:inputs])]

    schema = f"({schema_of(inputs, options)}, str? backend) -> Tensor[]"
    custom_op = torch.library.custom_op(f"fusewright::{name}", run, mutates_args=(), schema=schema)
    custom_op.register_fake(lambda *args: allocate(options(*args[inputs:-1]), *args[:inputs]))


@trace_constant
def _define(name: str) -> None:
    _define_refusal()
    _define_op(name)


class NoGradient(torch.autograd.Function):
    """Makes the backward pass raise. Cutting the graph instead would train the layers before on a wrong gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return result.detach()
        ctx.save_for_backward(*sources)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not torch.compiler.is_compiling():
            raise NotImplementedError(_NO_GRADIENT)
        # The compiler traces this even if it never runs, so there the error waits inside an operator.
        return None, *[torch.ops.fusewright.refuse_gradient(grad, source) for source in ctx.saved_tensors]


def inference_only(
    op: Op, *, inputs: int, options: Any, allocate: Callable[..., list[Tensor]]
) -> Callable[..., list[Tensor]]:
    """Returns `run(options, *tensors) -> results`, for `inputs` optional tensors and a NamedTuple type of `options`.

    `allocate` takes the same arguments, and returns empty contiguous results.
    """
    name = op.name
    _DEFINITIONS[name] = op, inputs, options, allocate

    def run(chosen: Any, *tensors: Tensor | None) -> list[Tensor]:
        if forward_ad._current_level >= 0:
            raise NotImplementedError(f"{name} has no forward-mode derivative")
        sources = [t for t in tensors if t is not None and t.requires_grad] if torch.is_grad_enabled() else []
        if sources:
            tensors = tuple([None if tensor is None else tensor.detach() for tensor in tensors])
        if torch.compiler.is_compiling():
            _define(name)
            results = getattr(torch.ops.fusewright, name)(*tensors, *chosen, forced_backend())
        else:
            results = op(chosen, *tensors)
        if sources:
            return [NoGradient.apply(result, *sources) if result.is_floating_point() else result for result in results]
        return results  # type: ignore[no-any-return]

    return run
