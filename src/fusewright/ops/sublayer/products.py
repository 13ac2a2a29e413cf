"""The gated activation with the product before it, in either pass: in one kernel where there is one that pays."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops import hopper
from fusewright.ops.activation import kernels
from fusewright.ops.activation.reference import GluOptions
from fusewright.ops.sublayer import extensions, linears, product_kernel
from fusewright.ops.sublayer.reference import Linear, MlpOptions
from fusewright.runtime import decisions
from fusewright.runtime.dispatch import path_of

_BAND_ROWS = 2048
_NATIVE, _TRITON = (path_of("gated_mlp", backend) for backend in ("native", "triton"))


def _native(options: MlpOptions, *matrices: Tensor | None) -> None:
    activation = extensions.ACTIVATIONS.index(options.activation)
    extensions.CUDA.load().product.default(*matrices, activation, _BAND_ROWS)


def _pays(x: Tensor) -> bool:
    """With fewer rows, cuBLAS's smaller tiles fill the GPU better."""
    return x.shape[0] >= 1024


def _suits_native(x: Tensor, inner: int, *others: Tensor) -> bool:
    fits = x.numel() > 0 and x.shape[0] < 2**31 and inner > 0 == inner % 16
    return fits and _pays(x) and hopper.can_describe(x, *others)


def forward(
    options: MlpOptions, x: Tensor, inner: Sequence[Linear], lows: Sequence[Tensor], native: bool, dry: bool
) -> tuple[Any, Tensor]:
    """`[gate | up]`, which may be None unless the call learns, and the gated value."""
    weights = [linear.weight for linear in inner]
    shape = x.shape[0], weights[0].shape[0] * len(weights)
    if native and not dry and not linears.has_additions(inner) and _suits_native(x, shape[1] // 2, *weights):
        parts, hidden = x.new_empty(shape) if options.learns else None, x.new_empty((shape[0], shape[1] // 2))
        _native(options, x, *(weights if len(weights) == 2 else weights[0].chunk(2)), parts, hidden, None)
        return parts, hidden
    if native and not dry:
        takes = "takes no bias or adapter" if linears.has_additions(inner) else "takes 1024 aligned tokens or more"
        decisions.correct(decisions.current(), _NATIVE, _TRITON, f"not a native kernel, since it {takes}")
    parts = linears.project(x, inner, lows)
    return parts, kernels.forward(GluOptions(options.activation), parts, None, dry)[0][0]


def backward(
    options: MlpOptions, down: linears.Gradients, parts: Tensor, native: bool, dry: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `[gate | up]`, and the gated value again if `down` reads it."""
    dy, weight = down.grad, down.linears[0].weight
    hidden = parts.new_empty((parts.shape[0], weight.shape[1])) if linears.reads_input(down.needs) else None
    if not dry and not down.lows:
        if native and _suits_native(dy, weight.shape[1], weight, parts):
            _native(options, dy, weight, None, parts, hidden, dparts := torch.empty_like(parts))
            return dparts, hidden
        if product_kernel.takes(dy, weight, parts):
            return product_kernel.run(options.activation, dy, weight, parts, hidden), hidden
    grads = [down.of_input()]
    return kernels.backward(GluOptions(options.activation), grads, (parts, None), (True, False), dry, hidden)[0], hidden  # type: ignore[return-value]
