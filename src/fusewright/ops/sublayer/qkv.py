"""The triton backend of `rotated_qkv`. The three projections share one matrix, and so do their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.norm.launchers import sum_partials
from fusewright.ops.rope.kernels import saved_tables
from fusewright.ops.rope.norm_kernels import plan, table_stride
from fusewright.ops.sublayer import entry, linears
from fusewright.ops.sublayer.reference import SLOTS, QkvOptions, Scaling, linears_of
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.launch import ceil_div

_INPUTS = 6 + 3 * SLOTS


def _rotate(scaling: Scaling, joined: Tensor, inputs: Sequence[Any]) -> list[Tensor]:
    """q and k as `[B, heads, T, D]`: with norms in new tensors, and without in their places in `joined`."""
    x, _, cos, sin, q_weight, k_weight = inputs[:6]
    (batch, tokens, _), size, row = x.shape, cos.shape[2], joined.shape[1]
    q_heads = inputs[6].shape[0] // size
    k_heads = (row // size - q_heads) // 2
    outputs: list[Any] = [None, None]
    if q_weight is None:
        strides = tokens * row, size, row, 1
        # Being disjoint, the parts need not share a version.
        q = joined.as_strided((batch, q_heads, tokens, size), strides).data
        k = joined.as_strided((batch, k_heads, tokens, size), strides, q_heads * size).data
    else:
        q, k = outputs = [
            joined.new_empty_strided((batch, heads, tokens, size), (tokens * heads * size, size, heads * size, 1))
            for heads in (q_heads, k_heads)
        ]
    launch, tile_tokens, groups, _ = plan(q_heads, k_heads, k_heads, size, scaling.cast_before_weight, None)
    launch(
        ceil_div(batch * tokens, tile_tokens) * groups, joined, None, q_weight, k_weight, cos, sin, *outputs,
        batch * tokens, tokens, table_stride(cos), scaling.eps, scaling.offset,
    )  # fmt: skip
    return [q, k]


def rotate_again(node: Any, scaling: Scaling) -> list[Tensor]:
    """Makes q and k again from what their autograd node keeps, which needs them to have had norms."""
    saved = node.saved_tensors
    return _rotate(scaling, saved[-1], saved)


def _forward(options: QkvOptions, *inputs: Any, dry: bool) -> tuple[list[Tensor], list[Tensor]]:
    x, projections = inputs[0], linears_of(inputs[6:], options.scales)
    (batch, tokens, width), values = x.shape, projections[2].weight
    residual = [x.new_empty((batch * tokens, width))] if options.adds else []
    rows, stats = entry.normalise(options, x, inputs[1], values.dtype, residual[0] if residual else None, dry)
    lows = linears.lower(rows, projections)
    joined = linears.project(rows, projections, lows)
    row, count = joined.shape[1], values.shape[0]
    v = joined.as_strided((batch, tokens, count), (tokens * row, row, 1), row - count).data
    kept = [stats, *lows] if inputs[4] is None else [stats, *lows, joined]
    return [*_rotate(options.heads, joined, inputs), v, *residual], kept


def _unrotate(
    scaling: Scaling, grads: Sequence[Tensor], inputs: Sequence[Any], joined: Tensor | None, learns: bool
) -> tuple[Any, ...]:
    """The gradients of the joined projections and of the heads' two weights."""
    dq, dk = [grad if grad.stride(3) == 1 else grad.contiguous() for grad in grads[:2]]
    (batch, q_heads, tokens, size), k_heads = dq.shape, dk.shape[1]
    (q_b, q_h, q_t, _), (k_b, k_h, k_t, _) = dq.stride(), dk.stride()
    cos, sin, q_weight, k_weight = inputs[2:6]
    launch, tile_tokens, groups, most = plan(q_heads, k_heads, k_heads, size, False, dq.device)
    programs = min(most, ceil_div(batch * tokens, tile_tokens)) * groups
    djoined = dq.new_empty((batch * tokens, (q_heads + 2 * k_heads) * size))
    partials: Any = None if joined is None else dq.new_empty(2 * programs * size, dtype=torch.float32)
    launch(
        programs, djoined, None, joined, None, q_weight, k_weight, cos, sin, dq, dk, grads[2].contiguous(), partials,
        batch * tokens, tokens, table_stride(cos), q_b, q_t, q_h, k_b, k_t, k_h, scaling.eps, scaling.offset,
    )  # fmt: skip
    if not learns:
        return djoined, None, None
    dweights = torch.empty_like(q_weight), torch.empty_like(k_weight)
    sum_partials(partials, programs, size, *dweights)
    return djoined, *dweights


def _backward(
    options: QkvOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    stats, *lows = saved[_INPUTS:]
    joined = None if saved[4] is None else lows.pop()
    djoined, *dweights = _unrotate(options.heads, grads, saved, joined, needs[4] or needs[5])
    found = linears.Gradients(djoined, linears_of(saved[6:], options.scales), lows, needs[6:])
    residual = grads[3] if options.adds else None
    dx, dnorm, *rest = entry.gradients(options, found, (saved[0], saved[1], stats), residual, needs, dry)
    return dx, dnorm, None, None, *dweights, *rest


_rotated_qkv = differentiable(
    "rotated_qkv",
    inputs=_INPUTS,
    options=QkvOptions,
    forward=_forward,
    save=lambda inputs, outputs, extras: (*saved_tables(inputs, 2), *extras),
    backward=_backward,
    compiles=False,
)


def rotated_qkv(options: QkvOptions, x: Tensor, norm_weight: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    dense = [None if tensor is None else tensor.contiguous() for tensor in tensors[:4]]
    return _rotated_qkv(options, x, norm_weight, *dense, *tensors[4:])
