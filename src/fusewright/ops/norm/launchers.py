"""The norms' triton backend: allocation, grids and autograd around the kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.fp8.products import Scaled
from fusewright.ops.norm import kernels, tuning
from fusewright.ops.norm.reference import NormOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Launch, as_rows, ceil_div, dense_like


class _Plan(NamedTuple):
    """The launches of one pass at one width."""

    main: Launch
    tile_rows: int
    blocks: int
    first: Launch | None
    """Gathers the sums of rows that span several blocks."""


def _variant(options: NormOptions, gated: bool, width: int, tile: tuning.Tile) -> dict[str, Any]:
    return {
        "WIDTH": width,
        "BLOCK": tile.block,
        "CENTER": options.center,
        "ACTIVATION": options.gate_activation if gated else "",
        "GATE_BEFORE": gated and options.gate_before,
    }


@lru_cache(maxsize=256)
def _forward_plan(options: NormOptions, gated: bool, width: int) -> _Plan:
    tile = tuning.forward_tile(width)
    variant, blocks = _variant(options, gated, width, tile), ceil_div(width, tile.block)
    main = kernels.norm_forward.configure(tile.warps, ROWS=tile.rows, CAST_EARLY=options.cast_before_weight, **variant)
    first = kernels.norm_wide_stats.configure(tile.warps, **variant) if blocks > 1 else None
    return _Plan(main, tile.rows, blocks, first)


@lru_cache(maxsize=256)
def _backward_plan(
    options: NormOptions,
    gated: bool,
    width: int,
    streamed: int,
    weight_grad: bool,
    bias_grad: bool,
    again: bool,
    rounds: bool,
    device: torch.device,
) -> tuple[_Plan, int]:
    """Also the most groups worth launching."""
    facts = read_facts(device)
    tile = tuning.backward_tile(width, streamed, facts.shared_memory, rounds)
    variant, blocks = _variant(options, gated, width, tile), ceil_div(width, tile.block)
    switches = {"WEIGHT_GRAD": weight_grad, "BIAS_GRAD": bias_grad, "CAST_EARLY": again and options.cast_before_weight}
    main = kernels.norm_backward.configure(tile.warps, ROWS=tile.rows, STAGES=tile.stages, **switches, **variant)
    first = kernels.norm_wide_grad_means.configure(tile.warps, **variant) if blocks > 1 else None
    groups = max(1, facts.multiprocessors * tile.per_multiprocessor // blocks)
    return _Plan(main, tile.rows, blocks, first), groups


@lru_cache(maxsize=256)
def _sum_plan(width: int) -> tuple[Launch, int]:
    tile = tuning.sum_tile(width)
    launch = kernels.norm_sum_partials.configure(tile.warps, WIDTH=width, BLOCK=tile.block, ROWS=tile.rows)
    return launch, ceil_div(width, tile.block)


def sum_partials(partials: Tensor, groups: int, width: int, first: Tensor, second: Tensor | None = None) -> None:
    """Sums `partials[parameter, groups, width]` into one or two gradients."""
    launch, blocks = _sum_plan(width)
    launch(blocks if second is None else 2 * blocks, partials, first, second, groups)


def forward(
    options: NormOptions,
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dry: bool,
    total: Tensor | None = None,
    rounded: Scaled | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Without a residual, a given `total` gets a copy of x. A given `rounded` gets the result."""
    width = x.shape[-1]
    rows = x.numel() // width if width else 0
    y: Any = rounded.floats if rounded else dense_like(x, options.out_dtype)
    stats = x.new_empty(rows * (1 + options.center), dtype=torch.float32)
    outputs = [y]
    if residual is not None:
        total = dense_like(x, torch.promote_types(x.dtype, residual.dtype))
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
    main, tile_rows, blocks, first = _forward_plan(options, gate is not None, width)
    if first:
        first(rows, x, residual, gate, total, stats, x_stride, other_stride, options.eps)
    main(
        ceil_div(rows, tile_rows) * blocks, x, residual, gate, weight, bias, total, stats,
        *(rounded or (None, None, y, None)), rows, x_stride, other_stride, options.eps, options.offset,
    )  # fmt: skip
    return outputs, [stats]


def _save(inputs: Tensors, outputs: list[Tensor], extras: list[Tensor]) -> Tensors:
    x, residual, gate, weight, bias = inputs
    return x if residual is None else outputs[1], gate, weight, bias, extras[0]


def backward(
    options: NormOptions,
    grads: Sequence[Tensor],
    saved: Sequence[Any],
    needs: Sequence[bool],
    dry: bool,
    y: Tensor | None = None,
    scales: Tensor | None = None,
    rounded: Scaled | None = None,
) -> Tensors:
    """A given `y` gets the result again, without a bias. With `scales`, x is the rounded result's values.

    A given `rounded` gets the gradient of x too.
    """
    x, gate, weight, bias, stats = saved
    dx = dense_like(x if scales is None else grads[-1]) if needs[0] or needs[1] else None
    dgate = dense_like(gate) if needs[2] else None
    dweight = dense_like(weight) if needs[3] else None
    dbias = dense_like(bias) if needs[4] else None
    results = (dx if needs[0] else None, dx if needs[1] else None, dgate, dweight, dbias)
    if dry:
        return results
    summed = [grad for grad in (dweight, dbias) if grad is not None]
    width, count = x.shape[-1], x.numel()
    if count == 0:
        for grad in summed:
            grad.zero_()
        return results

    x, x_stride = as_rows(x)
    dy, dy_stride = as_rows(grads[0])
    dtotal, other_stride, streamed = None, 0, x.itemsize + dy.itemsize
    if len(grads) > 1:
        dtotal, other_stride = as_rows(grads[1])
        streamed += dtotal.itemsize
    if gate is not None:
        gate, other_stride = as_rows(gate)
        streamed += gate.itemsize
    weight = None if weight is None else weight.contiguous()

    again = y is not None and scales is None
    plan = _backward_plan(
        options, gate is not None, width, streamed, needs[3], needs[4], again, bool(rounded), x.device
    )
    (main, tile_rows, blocks, first), groups = plan
    rows = count // width
    groups = min(groups, ceil_div(rows, tile_rows))
    partials = stats.new_empty(len(summed) * groups * width) if summed else None
    means = None
    if first:
        means = stats.new_empty(2 * rows)
        first(rows, x, gate, weight, stats, dy, means, x_stride, other_stride, dy_stride, options.offset)
    main(
        groups * blocks, x, gate, weight, stats, means, dy, dtotal, dx, dgate, partials, y, scales,
        *(rounded or (None, None))[:2], rows, groups, x_stride, other_stride, dy_stride, options.offset,
    )  # fmt: skip
    if partials is not None:
        sum_partials(partials, groups, width, *summed)
    return results


_norm = differentiable("norm", inputs=5, options=NormOptions, forward=forward, save=_save, backward=backward)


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
