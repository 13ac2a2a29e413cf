"""The convolution's triton backend: allocation, launches and autograd."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusewright.ops import packing
from fusewright.ops.convolution import kernels, tuning
from fusewright.ops.convolution.reference import ConvolutionOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.device import read_facts
from fusewright.runtime.launch import Kernel, Launch, ceil_div, contiguous, dense_like, next_power_of_2


@lru_cache(maxsize=256)
def _walk_plan(
    kernel: Kernel, tile: tuning.Tile, width: int, taps: int, silu: bool, itemsize: int
) -> tuple[Launch, int]:
    """The launch, and the channels in a program."""
    block, warps = tuning.block_and_warps(tile, width, taps, itemsize)
    constants = {"BLOCK": block, "ROWS": tile.rows, "STAGES": tile.stages}
    return kernel.configure(warps, WIDTH=width, TAPS=taps, SILU=silu, **constants), block


@lru_cache(maxsize=256)
def _state_plan(kernel: Kernel, width: int, taps: int, silu: bool) -> tuple[Launch, int]:
    """The launch, and the programs for each sequence."""
    padded = next_power_of_2(taps)
    block = min(tuning.STATE_BLOCK * 4 // max(4, padded), next_power_of_2(width))
    constants = {"BLOCK": block} | ({"PADDED_TAPS": padded} if kernel is kernels.convolution_step else {})
    launch = kernel.configure(
        min(tuning.STATE_WARPS, ceil_div(block, 32)), WIDTH=width, TAPS=taps, SILU=silu, **constants
    )
    return launch, ceil_div(width, block)


@lru_cache(maxsize=256)
def _sum_plan(width: int, taps: int, parts: int) -> tuple[Launch, int]:
    launch = kernels.convolution_sum_partials.configure(
        tuning.SUM_WARPS, WIDTH=width, TAPS=taps, PARTS=parts, BLOCK=tuning.SUM_BLOCK, ROWS=tuning.SUM_ROWS
    )
    return launch, parts * ceil_div(width, tuning.SUM_BLOCK)


def _as_tokens(x: Tensor) -> tuple[Tensor, int, int]:
    """x with adjacent channels, the gap between its batch's rows, and its token stride.

    Unlike the batch stride, the gap is zero for the usual layouts, so the token count cannot choose another binary.
    """
    if x.stride(2) != 1:
        x = x.contiguous()
    (batch, length, _), (batch_stride, stride, _) = x.shape, x.stride()
    return x, batch_stride - length * stride if batch > 1 else 0, stride


def _run_length(tile: tuning.Tile, x: Tensor, tokens: int, blocks: int) -> int:
    return tuning.run_length(tile, tokens, blocks, read_facts(x.device).multiprocessors)


def _forward(
    options: ConvolutionOptions,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    bounds: Tensor | None,
    dry: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    (batch, length, width), taps = x.shape, weight.shape[1]
    sequences = batch if bounds is None else bounds.shape[0] - 1
    y = dense_like(x)
    final = x.new_empty((sequences, width, taps)) if options.final_state else None
    outputs = [y] if final is None else [y, final]
    if dry:
        return outputs, []
    # On a GPU the kernel judges the boundaries itself, which saves five small launches.
    if bounds is not None and not (x.is_cuda and width):
        packing.check_bounds(bounds, length)
    if width == 0:
        return outputs, []

    x, gap, stride = _as_tokens(x)
    weight, bias, initial, bounds = contiguous(weight, bias, initial, bounds)
    if length == 1 and bounds is None:
        launch, blocks = _state_plan(kernels.convolution_step, width, taps, options.silu)
        launch(batch * blocks, x, weight, bias, initial, y, final, gap + stride)
        return outputs, []

    launch, block = _walk_plan(kernels.convolution_forward, tuning.FORWARD, width, taps, options.silu, x.itemsize)
    tokens, blocks = batch * length, ceil_div(width, block)
    run = _run_length(tuning.FORWARD, x, tokens, blocks)
    walkers = ceil_div(tokens, run) * blocks
    valid = None if bounds is None else x.new_empty((), dtype=torch.int32)
    programs = walkers + (0 if final is None else sequences * ceil_div(width * taps, block)) + (valid is not None)
    launch(
        programs,
        x,
        weight,
        bias,
        initial,
        bounds,
        y,
        final,
        valid,
        tokens,
        length,
        sequences,
        run,
        walkers,
        gap,
        stride,
    )
    if valid is not None and x.is_cuda:
        packing.assert_valid(valid)
    return outputs, []


def _backward(
    options: ConvolutionOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    results = [dense_like(tensor) if needed else None for tensor, needed in zip(saved, needs, strict=True)]
    dx, dweight, dbias, dinitial, _ = results
    (batch, length, width), taps = saved[0].shape, saved[1].shape[1]
    if dry or width == 0:
        return results

    (x, *x_strides), (dy, *dy_strides) = _as_tokens(saved[0]), _as_tokens(grads[0])
    weight, bias, initial, bounds, dfinal = contiguous(*saved[1:], grads[1] if options.final_state else None)
    operands, strides = (x, weight, bias, initial, bounds, dy), (*x_strides, *dy_strides)
    tokens, sequences = batch * length, batch if bounds is None else bounds.shape[0] - 1
    summed = dweight is not None or dbias is not None
    if dx is not None or summed:
        launch, block = _walk_plan(kernels.convolution_backward, tuning.BACKWARD, width, taps, options.silu, x.itemsize)
        blocks, parts = ceil_div(width, block), taps + (bias is not None)
        run = _run_length(tuning.BACKWARD, x, tokens, blocks)
        runs = ceil_div(tokens, run)
        partials = x.new_empty((runs, parts, width), dtype=torch.float32) if summed else None
        launch(runs * blocks, *operands, dx, partials, tokens, length, sequences, run, *strides)
        if summed:
            launch, programs = _sum_plan(width, taps, parts)
            launch(programs, partials, dweight, dbias, runs)
    if dinitial is not None or (dfinal is not None and dx is not None):
        launch, blocks = _state_plan(kernels.convolution_state_backward, width, taps, options.silu)
        launch(sequences * blocks, *operands, dfinal, dx, dinitial, tokens, length, *strides)
    return results


_convolution = differentiable(
    "causal_conv1d",
    inputs=5,
    options=ConvolutionOptions,
    forward=_forward,
    save=lambda inputs, *_: inputs,
    backward=_backward,
)


def causal_conv1d(options: ConvolutionOptions, *tensors: Tensor | None) -> tuple[Tensor, Tensor | None]:
    outputs = _convolution(options, *tensors)
    return outputs[0], outputs[1] if options.final_state else None
