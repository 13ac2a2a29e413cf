"""The operations that lazy logits record, and how each folds into the arguments of `linear_cross_entropy`."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Folded(NamedTuple):
    """`outer * tanh(inner * linear(hidden))` if `capped`, else `outer * linear(hidden)`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    outer: float = 1.0
    inner: float = 1.0
    capped: bool = False


class Step(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    fold: Callable[[Folded], Folded | None]
    """None if the loss cannot be fused after all."""
    layout: Tensor
    """The result, on the meta device."""
    pull: Callable[[Tensor, Callable[[], Tensor]], Tensor] = lambda grad, before: grad
    """The input's gradient, from the result's and, should it need them, the input's values."""


def fold_all(folded: Folded, steps: Iterable[Step]) -> Folded | None:
    for step in steps:
        if (following := step.fold(folded)) is None:
            return None
        folded = following
    return folded


def _dense_like(layout: Tensor) -> Tensor:
    return torch.empty(layout.shape, dtype=layout.dtype, device="meta")


def copied(layout: Tensor) -> Step:
    return Step(lambda x: x, lambda f: f, _dense_like(layout))


def _scale(layout: Tensor, apply: Callable[[Tensor], Tensor], factor: float) -> Step | None:
    if factor == 0 or not math.isfinite(factor):
        return None
    return Step(apply, lambda f: f._replace(outer=f.outer * factor), _dense_like(layout), lambda grad, _: grad * factor)


def _tanh(f: Folded) -> Folded | None:
    return None if f.capped else f._replace(outer=1.0, inner=f.outer, capped=True)


def _reshape(layout: Tensor, apply: Callable[[Tensor], Tensor]) -> Step | None:
    result = apply(layout)
    if result.dtype is not layout.dtype or result.dim() == 0 or result.shape[-1] != layout.shape[-1]:
        return None

    def fold(f: Folded) -> Folded:
        return f._replace(hidden=f.hidden.reshape(*result.shape[:-1], f.hidden.shape[-1]))

    return Step(apply, fold, result, lambda grad, _: grad.reshape(layout.shape))


def _index(layout: Tensor, apply: Callable[[Tensor], Tensor], index: Any) -> Step | None:
    parts = list(index) if type(index) is tuple else [index]
    bounds = [
        bound for part in parts for bound in ((part.start, part.stop, part.step) if type(part) is slice else [part])
    ]
    if not all(type(bound) is int or bound is None or bound is ... for bound in bounds) or None in parts:
        return None
    result = apply(layout)
    at = parts.index(...) if ... in parts else len(parts)
    before, after = parts[:at], parts[at + 1 :]
    *tokens, classes = before + [slice(None)] * (layout.dim() - len(before) - len(after)) + after
    if type(classes) is not slice:
        return None

    def fold(f: Folded) -> Folded:
        f = f._replace(hidden=f.hidden[tuple(tokens)])
        if result.shape[-1] == layout.shape[-1]:
            return f
        return f._replace(weight=f.weight[classes], bias=None if f.bias is None else f.bias[classes])

    def pull(grad: Tensor, before: Callable[[], Tensor]) -> Tensor:
        whole = grad.new_zeros(layout.shape)
        whole[index] = grad
        return whole

    return Step(apply, fold, result, pull)


def _cast(layout: Tensor, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    if "copy" in kwargs or "memory_format" in kwargs:
        return None
    target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if (target is not None and target != device) or (dtype is not None and dtype not in _DTYPES):
        return None
    dtype = dtype or layout.dtype
    return Step(lambda x: x.to(dtype), lambda f: f, layout.to(dtype))


_MULTIPLY = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
_DIVIDE = {Tensor.div, Tensor.__truediv__, torch.div}
_TANH = {Tensor.tanh, torch.tanh}
_RESHAPE = {Tensor.view, Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten, Tensor.squeeze, Tensor.unsqueeze}
_COPY = {Tensor.contiguous, Tensor.clone, torch.clone}
_CASTS = {Tensor.float: torch.float32, Tensor.bfloat16: torch.bfloat16, Tensor.half: torch.float16}


def record(
    func: Any, layout: Tensor, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Step | None:
    """The step for `func(logits, *args, **kwargs)`, or None if that needs the values."""

    def apply(x: Tensor) -> Tensor:
        return func(x, *args, **kwargs)

    if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
        return None
    if len(args) == 1 and not kwargs and type(args[0]) in (int, float):
        if func in _MULTIPLY:
            return _scale(layout, apply, args[0])
        if func in _DIVIDE and args[0]:
            return _scale(layout, apply, 1 / args[0])
    if func in _TANH:
        return Step(
            apply, _tanh, _dense_like(layout), lambda grad, before: torch.ops.aten.tanh_backward(grad, before().tanh())
        )
    if func in _RESHAPE or (func in _COPY and not kwargs):
        return _reshape(layout, apply)
    if func is Tensor.__getitem__:
        return _index(layout, apply, args[0])
    if func in _CASTS:
        return _cast(layout, device, (_CASTS[func],), kwargs)
    if func is Tensor.to and len(args) <= 2 and not any(value is True for value in args):
        return _cast(layout, device, args, kwargs)
    return None
