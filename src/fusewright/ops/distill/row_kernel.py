"""The triton backend of `linear_jsd`: one kernel for a row of both models' logits, inside the row loop."""

from functools import partial

import torch
import triton
import triton.language as tl

from fusewright.ops.distill.kernel_math import switches, terms
from fusewright.ops.distill.teacher import DistillOptions, teacher_logits
from fusewright.ops.head.chunks import even_parts
from fusewright.ops.head.rescale_kernel import rescale_in_triton
from fusewright.ops.head.rows import Chunk, Steps, chunked_loss, through_logits
from fusewright.ops.kernel_math import exp, transform_logits
from fusewright.runtime.launch import Kernel, ceil_div, next_power_of_2

_TEACHER_TOKENS = 1024
"""The teacher's logits are made this many at a time, which is enough for a fast product."""


@triton.jit
def _read(
    logits: tl.tensor, col: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    CLASSES: tl.constexpr, PADDED: tl.constexpr, SCALED: tl.constexpr, CAPPED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    z, slope = transform_logits(tl.load(logits + col, col < PADDED), scale, softcap, SCALED, CAPPED)
    return tl.where(col < CLASSES, z, -float("inf")), slope


@triton.jit
def _add(peaks: tl.tensor, sums: tl.tensor, z: tl.tensor) -> tl.tensor:
    higher = tl.maximum(peaks, tl.max(z, axis=1))
    return higher, sums * exp(peaks - higher) + tl.sum(exp(z - higher[:, None]), axis=1)


@triton.jit
def _normaliser(peaks: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """The logsumexp in two parts, since a large peak would round the other away."""
    peak = tl.max(peaks)
    return peak, tl.log(tl.sum(sums * exp(peaks - peak)))


@Kernel
@triton.jit(do_not_specialize=["top", "grad_stride"])
def distill_rows(
    STUDENT: tl.tensor, TEACHER: tl.tensor, COUNTED: tl.tensor, LOSS: tl.tensor, GRAD: tl.tensor,
    top: tl.tensor, grad_stride: tl.tensor, beta: tl.float32, rest: tl.float32,
    scale: tl.float32, softcap: tl.float32, teacher_scale: tl.float32, teacher_softcap: tl.float32,
    CLASSES: tl.constexpr, PADDED: tl.constexpr, LANES: tl.constexpr, KIND: tl.constexpr, NVIDIA: tl.constexpr,
    SCALED: tl.constexpr, CAPPED: tl.constexpr, TEACHER_SCALED: tl.constexpr, TEACHER_CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row of the teacher's logits. With GRAD, it overwrites the student's row with u - q·Σu.

    u is the derivative by log q. It reads both rows for their normalisers, for the loss and Σu, and for the gradient.
    KL(p‖q) has Σu = -1, and takes the last two at once. Each pass starts where the last ended, which L2 still holds.
    """
    row = top + tl.program_id(0).to(tl.int64)
    BLOCK: tl.constexpr = LANES * 8
    BLOCKS: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    # Each lane keeps its own sums over 16 bytes at a time, so the loops have no barrier.
    lane = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    student, teacher = STUDENT + row * PADDED, TEACHER + (row - top) * PADDED
    if tl.load(COUNTED + row) == 0:
        tl.store(LOSS + row, 0.0)
        if GRAD is not None:
            for block in range(BLOCKS):
                tl.store(student + block * BLOCK + lane, 0.0, block * BLOCK + lane < PADDED)
        return

    peaks, sums = tl.full([LANES], -3.0e38, tl.float32), tl.zeros([LANES], tl.float32)
    teacher_peaks, teacher_sums, losses, slopes = peaks, sums, sums, sums
    for block in range(BLOCKS):
        col = block * BLOCK + lane
        s, _s = _read(student, col, scale, softcap, CLASSES, PADDED, SCALED, CAPPED)
        t, _t = _read(teacher, col, teacher_scale, teacher_softcap, CLASSES, PADDED, TEACHER_SCALED, TEACHER_CAPPED)
        peaks, sums = _add(peaks, sums, s)
        teacher_peaks, teacher_sums = _add(teacher_peaks, teacher_sums, t)
    peak, log_sum = _normaliser(peaks, sums)
    teacher_peak, teacher_log_sum = _normaliser(teacher_peaks, teacher_sums)

    PASSES: tl.constexpr = 1 if GRAD is None or KIND == "forward" else 2
    upstream, total = 0.0 if GRAD is None else tl.load(GRAD + row * grad_stride), -1.0
    for PASS in tl.static_range(PASSES):
        for block in range(BLOCKS):
            at = (block if PASS else BLOCKS - 1 - block) * BLOCK + lane
            z, slope = _read(student, at, scale, softcap, CLASSES, PADDED, SCALED, CAPPED)
            y, _y = _read(teacher, at, teacher_scale, teacher_softcap, CLASSES, PADDED, TEACHER_SCALED, TEACHER_CAPPED)
            term, u, q = terms(z - peak - log_sum, y - teacher_peak - teacher_log_sum, beta, rest, KIND, NVIDIA)
            if PASS == 0:
                losses += tl.sum(term, axis=1)
                slopes += tl.sum(u, axis=1)
            if GRAD is not None and PASS == PASSES - 1:
                tl.store(student + at, (u - q * total) * (upstream * slope), at < PADDED)
        if PASS == 0:
            tl.store(LOSS + row, tl.sum(losses))
            total = tl.sum(slopes)


def _rows(options: DistillOptions, chunk: Chunk) -> None:
    rows, classes = chunk.logits.shape
    lanes = min(512, max(32, next_power_of_2(ceil_div(classes, 8))))
    launch = distill_rows.configure(
        max(1, lanes // 64), CLASSES=classes, PADDED=chunk.logits.stride(0), LANES=lanes,
        SCALED=options.scale != 1, CAPPED=options.softcap > 0, TEACHER_SCALED=options.teacher_scale != 1,
        TEACHER_CAPPED=options.teacher_softcap > 0, **switches(options.beta, chunk.x),
    )  # fmt: skip
    grad, counted = None if chunk.upstream is None else chunk.upstream[0], chunk.counted.view(torch.uint8)
    transforms = options.scale, options.softcap, options.teacher_scale, options.teacher_softcap
    scalars = 0 if grad is None else grad.stride(0), options.beta, 1 - options.beta, *transforms
    size = even_parts(rows, _TEACHER_TOKENS)
    for top in range(0, rows, size):
        teacher = teacher_logits(chunk, slice(top, top + size))
        launch(len(teacher), chunk.logits, teacher, counted, chunk.results[0], grad, top, *scalars)
        del teacher


_steps = Steps(
    partial(through_logits, _rows), rescale_in_triton, lambda options, dtype: options.teacher_itemsize, lean=True
)
linear_jsd = chunked_loss("linear_jsd", DistillOptions, _steps, shared=2, results=1)
