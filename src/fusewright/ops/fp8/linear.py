"""Both backends of `fp8_linear`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common import compute_dtype
from fusewright.ops.fp8 import choice, products, reference
from fusewright.ops.fp8.products import Scaled, Steps
from fusewright.runtime.autograd import differentiable
from fusewright.runtime.decisions import note


class Options(NamedTuple):
    dtype: torch.dtype
    input_dtype: torch.dtype
    keep_input: bool


def _forward(steps: Callable[[], Steps], options: Options, x: Tensor, weight: Tensor, bias: Any, dry: bool) -> Any:
    if dry:
        rows, y = Scaled.empty(x, x.shape), x.new_empty((len(x), len(weight)), dtype=options.dtype)
        scales = rows.scales.new_empty(len(weight))
    else:
        rows, bias = products.rounded(steps(), x), None if bias is None else bias.to(options.dtype).contiguous()
        matrix, scales = products.stacked(steps(), [weight])
        y = products.product(steps(), rows, matrix, options.dtype, bias)
    return [y], [rows.scales, scales, *([] if options.keep_input else [rows.values])]


def _save(inputs: Any, outputs: Any, extras: Any) -> Any:
    (x, weight, bias), (scales, weight_scales, *values) = inputs, extras
    return weight, bias, (values or [x])[0] if weight.requires_grad else None, scales, weight_scales


def _backward(steps: Callable[[], Steps], options: Options, grads: Any, saved: Any, needs: Any, dry: bool) -> Any:
    (grad,), (weight, bias, x, scales, weight_scales) = grads, saved
    dbias = grad.sum(0, dtype=compute_dtype(grad.dtype)).to(bias.dtype) if needs[2] else None
    if dry:
        dx = grad.new_empty((len(grad), weight.shape[1]), dtype=options.input_dtype)
        return dx, weight.new_empty(weight.shape), dbias
    rows, dx = products.rounded(steps(), grad), None
    if needs[0]:
        dx = products.product(steps(), rows, products.turned(steps(), [weight], weight_scales), options.input_dtype)
    return dx, products.grad_weight(steps(), rows, Scaled(x, scales), weight.dtype) if needs[1] else None, dbias


def _backend(name: str, steps: Callable[[], Steps]) -> Callable[..., Tensor]:
    op = differentiable(
        name, inputs=3, options=Options, forward=partial(_forward, steps), save=_save,
        backward=partial(_backward, steps), second_derivative=" Use F.linear, or leave precision out.",
    )  # fmt: skip

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, keep_input: bool) -> Tensor:
        (y,) = op(Options(dtype, x.dtype, keep_input), x.reshape(-1, x.shape[-1]), weight, bias)
        return y.view(*x.shape[:-1], len(weight))

    return run


@cache
def _kernels() -> Steps:
    from fusewright.ops.fp8.kernels import STEPS

    return STEPS


_in_kernels, _emulated = _backend("fp8_linear", _kernels), _backend("fp8_linear_torch", lambda: reference.STEPS)


def in_triton(*call: Any) -> Tensor:
    note(choice.IN_FP8)
    return _in_kernels(*call)


def in_torch(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, keep_input: bool) -> Tensor:
    if choice.emulates(x, *weight.shape):
        note(choice.EMULATED)
        return _emulated(x, weight, bias, dtype, keep_input)
    note(choice.NOT_IN_FP8, choice.why_unrounded(x, *weight.shape))
    return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
