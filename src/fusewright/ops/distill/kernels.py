"""The triton backend of `kl_div` and `jsd`."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.distill.kernel_math import log, switches, terms
from fusewright.ops.distill.reference import DivergenceOptions
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.launch import Kernel, as_rows, ceil_div, next_power_of_2

_MOST_COLUMNS = 2048


@Kernel
@triton.jit
def divergence_block(
    INPUT: tl.tensor, TARGET: tl.tensor, COUNTED: tl.tensor, GRAD: tl.tensor, OUT: tl.tensor,
    stride: tl.tensor, target_stride: tl.tensor, beta: tl.float32, rest: tl.float32,
    CLASSES: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, LOG_TARGET: tl.constexpr,
    ELEMENTWISE: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """BLOCK classes of a row of `[rows, CLASSES]`. It reads both sides once, unless the row is not counted.

    OUT gets the terms, or their sum in `[rows, blocks]`. Given the result's GRAD, it gets the input's gradient.
    """
    BLOCKS: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    row, col = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live = col < (CLASSES if COUNTED is None else tl.load(COUNTED + row).to(tl.int32) * CLASSES)
    log_q = tl.load(INPUT + row * stride + col, live, 0.0).to(tl.float32)
    given = tl.load(TARGET + row * target_stride + col, live, 0.0).to(tl.float32)
    if LOG_TARGET:
        term, slope, q = terms(log_q, given, beta, rest, KIND, NVIDIA)
        if KIND == "reverse":
            slope += q
    else:
        term, slope = tl.where(given == 0, 0.0, given * (log(given, NVIDIA) - log_q)), -given
    if GRAD is not None:
        upstream = tl.load(GRAD + row * CLASSES + col, live, 0.0) if ELEMENTWISE else tl.load(GRAD + row)
        tl.store(OUT + row * CLASSES + col, tl.where(live, slope * upstream, 0.0), col < CLASSES)
    elif ELEMENTWISE:
        tl.store(OUT + row * CLASSES + col, term, col < CLASSES)
    else:
        tl.store(OUT + tl.program_id(0), tl.sum(tl.where(live, term, 0.0)))


def _launch(
    options: DivergenceOptions, input: Tensor, target: Tensor, counted: Tensor | None, grad: Tensor | None, out: Tensor
) -> None:
    (rows, classes), beta = input.shape, options.beta
    (input, stride), (target, target_stride) = as_rows(input), as_rows(target)
    block = min(_MOST_COLUMNS, max(32, next_power_of_2(classes)))
    launch = divergence_block.configure(
        max(1, block // 1024), CLASSES=classes, BLOCK=block, LOG_TARGET=options.log_target,
        ELEMENTWISE=options.elementwise, **switches(beta, input),
    )  # fmt: skip
    flags = None if counted is None else counted.view(torch.uint8)
    launch(rows * ceil_div(classes, block), input, target, flags, grad, out, stride, target_stride, beta, 1 - beta)


def _forward(
    options: DivergenceOptions, input: Tensor, target: Tensor, counted: Tensor | None, dry: bool
) -> tuple[list[Tensor], list[Tensor]]:
    rows, classes = input.shape
    out = input.new_empty(
        rows, classes if options.elementwise else ceil_div(classes, _MOST_COLUMNS), dtype=torch.float32
    )
    if not dry and input.numel():
        _launch(options, input, target, counted, None, out)
    return [out if options.elementwise else out.sum(1)], []


def _backward(
    options: DivergenceOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    input, target, counted = saved
    out = input.new_empty(input.shape)
    if not dry and input.numel():
        _launch(options, input, target, counted, grads[0].contiguous(), out)
    return out, None, None


divergence = differentiable(
    "divergence",
    inputs=3,
    options=DivergenceOptions,
    forward=_forward,
    save=lambda inputs, outputs, extras: inputs,
    backward=_backward,
    second_derivative=" Run under fusewright.use_backend('torch').",
)
