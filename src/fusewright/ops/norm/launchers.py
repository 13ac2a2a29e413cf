"""The norms' triton backend: allocation, grids and autograd around the kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.norm import kernels, tuning
from fusewright.ops.norm.reference import NormOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import as_rows, ceil_div

_DENSE = torch.contiguous_format


def _variant(options: NormOptions, gate: Tensor | None) -> dict[str, Any]:
    gated = gate is not None
    return {
        "CENTER": options.center,
        "ACTIVATION": options.gate_activation if gated else "",
        "GATE_BEFORE": gated and options.gate_before,
    }


def _forward(
    options: NormOptions,
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dry: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    width = x.shape[-1]
    rows = x.numel() // width if width else 0
    y = torch.empty_like(x, dtype=options.out_dtype, memory_format=_DENSE)
    stats = x.new_empty(rows * (1 + options.center), dtype=torch.float32)
    outputs, total = [y], None
    if residual is not None:
        total = torch.empty_like(y, dtype=torch.promote_types(x.dtype, residual.dtype))
        outputs.append(total)
    if dry or rows == 0:
        return outputs, [stats]

    x, x_stride = as_rows(x)
    other_stride = 0
    if residual is not None:
        residual, other_stride = as_rows(residual)
    if gate is not None:
        gate, other_stride = as_rows(gate)
    weight = None if weight is None else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    tile, variant = tuning.forward_tile(width), _variant(options, gate)
    if width > tile.block:
        pointers = (x, residual, gate, total, stats)
        scalars = (x_stride, other_stride, options.eps)
        kernels.norm_wide_stats.launch(rows, pointers, scalars, tile.warps, WIDTH=width, BLOCK=tile.block, **variant)
    kernels.norm_forward.launch(
        ceil_div(rows, tile.rows) * ceil_div(width, tile.block),
        (x, residual, gate, weight, bias, y, total, stats),
        (rows, x_stride, other_stride, options.eps, options.offset),
        tile.warps,
        WIDTH=width,
        BLOCK=tile.block,
        ROWS=tile.rows,
        CAST_EARLY=options.cast_before_weight,
        **variant,
    )
    return outputs, [stats]


def _save(inputs: Tensors, outputs: list[Tensor], extras: list[Tensor]) -> Tensors:
    x, residual, gate, weight, bias = inputs
    return x if residual is None else outputs[1], gate, weight, bias, extras[0]


def _backward(
    options: NormOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    x, gate, weight, bias, stats = saved
    dx = torch.empty_like(x, memory_format=_DENSE) if needs[0] or needs[1] else None
    dgate = torch.empty_like(gate, memory_format=_DENSE) if needs[2] else None
    dweight = torch.empty_like(weight, memory_format=_DENSE) if needs[3] else None
    dbias = torch.empty_like(bias, memory_format=_DENSE) if needs[4] else None
    results = (dx if needs[0] else None, dx if needs[1] else None, dgate, dweight, dbias)
    if dry:
        return results
    summed = [grad for grad in (dweight, dbias) if grad is not None]
    if x.numel() == 0:
        for grad in summed:
            grad.zero_()
        return results

    width = x.shape[-1]
    rows = x.numel() // width
    x, x_stride = as_rows(x)
    dy, dy_stride = as_rows(grads[0])
    dtotal, other_stride = as_rows(grads[1]) if len(grads) > 1 else (None, 0)
    if gate is not None:
        gate, other_stride = as_rows(gate)
    weight = None if weight is None else weight.contiguous()

    facts = read_facts(x.device)
    streamed = sum(tensor.element_size() for tensor in (x, dy, dtotal, gate) if tensor is not None)
    tile, variant = tuning.backward_tile(width, streamed, facts.shared_memory), _variant(options, gate)
    blocks = ceil_div(width, tile.block)
    groups = min(ceil_div(rows, tile.rows), max(1, facts.multiprocessors * tile.per_multiprocessor // blocks))
    partials = stats.new_empty(len(summed) * groups * width) if summed else None
    means = None
    if blocks > 1:
        means = stats.new_empty(2 * rows)
        kernels.norm_wide_grad_means.launch(
            rows,
            (x, gate, weight, stats, dy, means),
            (x_stride, other_stride, dy_stride, options.offset),
            tile.warps,
            WIDTH=width,
            BLOCK=tile.block,
            **variant,
        )
    kernels.norm_backward.launch(
        groups * blocks,
        (x, gate, weight, stats, means, dy, dtotal, dx, dgate, partials),
        (rows, groups, x_stride, other_stride, dy_stride, options.offset),
        tile.warps,
        WIDTH=width,
        BLOCK=tile.block,
        ROWS=tile.rows,
        STAGES=tile.stages,
        WEIGHT_GRAD=needs[3],
        BIAS_GRAD=needs[4],
        **variant,
    )
    if summed:
        tile = tuning.sum_tile(width)
        kernels.norm_sum_partials.launch(
            len(summed) * ceil_div(width, tile.block),
            (partials, summed[0], summed[1] if len(summed) > 1 else None),
            (groups,),
            tile.warps,
            WIDTH=width,
            BLOCK=tile.block,
            ROWS=tile.rows,
        )
    return results


_norm = differentiable("norm", inputs=5, options=NormOptions, forward=_forward, save=_save, backward=_backward)


def norm(
    options: NormOptions,
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, ...]:
    if x.dim() == 4 and residual is None and gate is None and not x.is_contiguous():
        # Attention hands a [B, heads, T, D] view of [B, T, heads, D] memory. Follow the memory, and copy nothing.
        token_major = x.transpose(1, 2)
        if token_major.is_contiguous():
            return (_norm(options, token_major, None, None, weight, bias)[0].transpose(1, 2),)
    return _norm(options, x, residual, gate, weight, bias)
