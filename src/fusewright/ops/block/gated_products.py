"""The gated activation inside the product before it, in either pass. Each gives None where that would not pay."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops import hopper
from fusewright.ops.activation.reference import GluOptions
from fusewright.ops.block import extensions, product_kernel
from fusewright.ops.projection.products import Products
from fusewright.ops.projection.tape import Tape


def _native(options: GluOptions, *matrices: Tensor | None) -> None:
    activation = extensions.ACTIVATIONS.index(options.activation)
    extensions.CUDA.load().product.default(*matrices, activation, extensions.BAND_ROWS)


def _suits_native(x: Tensor, inner: int, *others: Tensor) -> bool:
    return x.shape[0] < 2**31 and inner % 16 == 0 and hopper.can_describe(x, *others)


def forward(options: GluOptions, first: Products, x: Tensor, tape: Tape) -> tuple[Any, Tensor] | None:
    """`[gate | up]` if the tape keeps it, and the gated value."""
    rows, inner = x.shape[0], first.width // 2
    if first.adapters or first.has_bias or not _suits_native(x, inner):
        return None
    weights = first.matrices(x, tape, stacks=False)
    if not hopper.can_describe(*weights):
        return None
    parts, hidden = x.new_empty((rows, 2 * inner)) if tape.keeps else None, x.new_empty((rows, inner))
    _native(options, x, *(weights if len(weights) == 2 else weights[0].chunk(2)), parts, hidden, None)
    return parts, hidden


def backward(
    options: GluOptions, last: Products, grad: Tensor, parts: Tensor, hidden: Tensor | None, tape: Tape, native: bool
) -> Tensor | None:
    """The gradient of `[gate | up]`. A given `hidden` gets the gated value again."""
    native = native and _suits_native(grad, parts.shape[1] // 2, parts)
    if last.adapters or not (native or product_kernel.takes(grad, parts)):
        return None
    (weight,) = last.matrices(grad, tape)
    if not hopper.can_describe(weight):
        return None
    if native:
        _native(options, grad, weight, None, parts, hidden, dparts := torch.empty_like(parts))
        return dparts
    return product_kernel.run(options.activation, grad, weight, parts, hidden)
