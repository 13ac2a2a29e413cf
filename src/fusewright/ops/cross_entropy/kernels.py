"""The losses' triton backend: one kernel for a row of logits, used alone and inside the chunk loop."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.cross_entropy import exp_kernels
from fusewright.ops.cross_entropy.per_token import token_losses
from fusewright.ops.cross_entropy.reference import LossOptions
from fusewright.ops.head.rescale_kernel import rescale_in_triton
from fusewright.ops.head.rows import Chunk, Steps, chunked_loss, through_logits
from fusewright.ops.head.sharding import Shard
from fusewright.ops.kernel_math import transform_logits
from fusewright.ops.log_probs.kernels import split
from fusewright.runtime.autograd import Tensors, differentiable
from fusewright.runtime.launch import Kernel, as_rows, ceil_div, next_power_of_2

_STATS = 3


@Kernel
@triton.jit(do_not_specialize=["ignore_index", "grad_stride", "z_grad_stride"])
def cross_entropy_rows(
    LOGITS: tl.tensor, TARGET: tl.tensor, CLASS_WEIGHT: tl.tensor,
    LOSS: tl.tensor, Z: tl.tensor, CORRECT: tl.tensor, STATS: tl.tensor,
    LOSS_GRAD: tl.tensor, Z_GRAD: tl.tensor, OUT: tl.tensor,
    stride: tl.tensor, out_stride: tl.tensor, ignore_index: tl.tensor, grad_stride: tl.tensor, z_grad_stride: tl.tensor,
    smoothing: tl.float32, scale: tl.float32, softcap: tl.float32,
    CLASSES: tl.constexpr, PADDED: tl.constexpr, LANES: tl.constexpr, STAGES: tl.constexpr,
    SMOOTH: tl.constexpr, SCALED: tl.constexpr, CAPPED: tl.constexpr, Z_LOSS: tl.constexpr, ACCURACY: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row x of `[N, CLASSES]` logits, with target y, class weights w and p = softmax(x).

        loss = (1 - ε)·w_y·(lse - x_y) + ε·mean(w·(lse - x))                    z = lse²
        dx = dloss·[((1 - ε)·w_y + ε·mean(w))·p - (1 - ε)·w_y·onehot - ε·w/CLASSES] + dz·2·lse·p

    With LOSS it reads the row once for the loss. With OUT it reads the row and writes dx, perhaps over it. Doing both,
    it walks back from the row's end, the part most likely to be in L2 still. `STATS[N, 3]` carries the maximum, the
    sum of exponentials and mean(w) from a launch that does the first to one that does the second. Columns up to PADDED
    may be read and written, which keeps the accesses 16 bytes wide for a vocabulary of any size.
    """
    row = tl.program_id(0).to(tl.int64)
    BLOCK: tl.constexpr = LANES * 8
    BLOCKS: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    # Each lane keeps its own running maximum over 16 bytes at a time, so the loop has no barrier.
    lane = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    logits = LOGITS + row * stride
    target = tl.load(TARGET + row)

    if (target == ignore_index) | (target < 0) | (target >= CLASSES):
        if LOSS is not None:
            tl.store(LOSS + row, 0.0)
            tl.store(Z + row, 0.0)
            tl.store(CORRECT + row, 0.0)
        if OUT is not None:
            for block in range(BLOCKS):
                tl.store(OUT + row * out_stride + block * BLOCK + lane, 0.0, block * BLOCK + lane < PADDED)
        return

    y = target.to(tl.int32)
    hard = 1.0 - smoothing
    if CLASS_WEIGHT is not None:
        hard *= tl.load(CLASS_WEIGHT + y)
    mean_weight = 1.0

    if LOSS is not None:
        picked, _ = transform_logits(tl.load(logits + y), scale, softcap, SCALED, CAPPED)
        peaks = tl.full([LANES], -3.0e38, tl.float32)  # finite, so that a lane of -inf gives 0 and not NaN
        sums = tl.zeros([LANES], tl.float32)
        spread = tl.zeros([LANES], tl.float32)
        weights = tl.zeros([LANES], tl.float32)
        beaten = tl.zeros([LANES], tl.int32)
        for block in range(BLOCKS):
            col = block * BLOCK + lane
            mask = col < CLASSES
            x, _slope = transform_logits(tl.load(logits + col, col < PADDED), scale, softcap, SCALED, CAPPED)
            if SMOOTH:
                w = tl.where(mask, 1.0, 0.0) if CLASS_WEIGHT is None else tl.load(CLASS_WEIGHT + col, mask, other=0.0)
                spread += tl.sum(tl.where(mask, w * (x - picked), 0.0), axis=1)
                weights += tl.sum(w, axis=1)
            x = tl.where(mask, x, -float("inf"))
            if ACCURACY:  # ties go to the lowest index, as in argmax
                beaten |= tl.max(((x > picked) | ((x == picked) & (col < y))).to(tl.int32), axis=1)
            higher = tl.maximum(peaks, tl.max(x, axis=1))
            sums = sums * tl.exp(peaks - higher) + tl.sum(tl.exp(x - higher[:, None]), axis=1)
            peaks = higher
        peak = tl.max(peaks)
        total = tl.sum(sums * tl.exp(peaks - peak))
        surprise = tl.log(total) + (peak - picked)
        loss = hard * surprise
        if SMOOTH:
            mean_weight = tl.sum(weights) / CLASSES
            loss += smoothing * (mean_weight * surprise - tl.sum(spread) / CLASSES)
        lse = peak + tl.log(total)
        tl.store(LOSS + row, loss)
        tl.store(Z + row, lse * lse if Z_LOSS else 0.0)
        tl.store(CORRECT + row, 1.0 - tl.max(beaten) if ACCURACY else 0.0)
        if STATS is not None:
            tl.store(STATS + 3 * row, peak)
            tl.store(STATS + 3 * row + 1, total)
            tl.store(STATS + 3 * row + 2, mean_weight)
        tl.debug_barrier()  # every thread has read x_y before any overwrites it
    else:
        peak = tl.load(STATS + 3 * row)
        total = tl.load(STATS + 3 * row + 1)
        mean_weight = tl.load(STATS + 3 * row + 2)

    if OUT is not None:
        upstream = tl.load(LOSS_GRAD + row * grad_stride)
        mass = upstream * (hard + smoothing * mean_weight)
        if Z_LOSS:
            mass += tl.load(Z_GRAD + row * z_grad_stride) * 2 * (peak + tl.log(total))
        mass /= total
        for back in tl.range(BLOCKS, num_stages=STAGES):
            at = (BLOCKS - 1 - back) * BLOCK + lane
            raw = tl.load(logits + at, at < PADDED, eviction_policy="evict_first")
            value, slope = transform_logits(raw, scale, softcap, SCALED, CAPPED)
            grad = tl.exp(value - peak) * mass
            grad = tl.where(at == y, grad - upstream * hard, grad)
            if SMOOTH:
                share = 1.0 if CLASS_WEIGHT is None else tl.load(CLASS_WEIGHT + at, at < CLASSES)
                grad -= upstream * smoothing / CLASSES * share
            tl.store(OUT + row * out_stride + at, grad * slope, at < PADDED, eviction_policy="evict_first")


def _tile(classes: int, both_passes: bool) -> tuple[int, int]:
    """Lanes of eight logits, and warps, measured on an H100."""
    # One program to a multiprocessor keeps long rows in L2 between the two passes.
    if both_passes and classes > 65536:
        return 2048, 32
    lanes = min(1024, max(32, next_power_of_2(ceil_div(classes, 8))))
    return lanes, max(1, lanes // 64)


def _launch(
    options: LossOptions,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    results: Tensors = (None, None, None),
    stats: Tensor | None = None,
    upstream: Sequence[Tensor] | None = None,
    out: Tensor | None = None,
    padded: bool = False,
) -> None:
    rows, classes = logits.shape
    if rows == 0:
        return
    logits, stride = (logits, logits.stride(0)) if padded else as_rows(logits)
    strides = (stride, 0 if out is None else out.stride(0))
    lanes, warps = _tile(classes, results[0] is not None and out is not None)
    launch = cross_entropy_rows.configure(
        warps,
        CLASSES=classes,
        PADDED=stride if padded else classes,
        LANES=lanes,
        STAGES=3 if results[0] is None else 1,
        SMOOTH=options.label_smoothing > 0,
        SCALED=options.logit_scale != 1,
        CAPPED=options.softcap > 0,
        Z_LOSS=options.z_loss,
        ACCURACY=options.accuracy,
    )
    class_weight = None if class_weight is None else class_weight.contiguous()
    pointers = (logits, target.contiguous(), class_weight, *results, stats, *(upstream or (None, None)), out)
    grad_strides = (0, 0) if upstream is None else (upstream[0].stride(0), upstream[1].stride(0))
    floats = (options.label_smoothing, options.logit_scale, options.softcap)
    launch(rows, *pointers, *strides, options.ignore_index, *grad_strides, *floats)


def _forward(
    options: LossOptions, logits: Tensor, target: Tensor, class_weight: Tensor | None, dry: bool
) -> tuple[list[Tensor], list[Tensor]]:
    results = [logits.new_empty(logits.shape[0], dtype=torch.float32) for _ in range(3)]
    stats = logits.new_empty(logits.shape[0] * _STATS, dtype=torch.float32)
    if not dry:
        _launch(options, logits, target, class_weight, results, stats)
    return results, [stats]


def _backward(
    options: LossOptions, grads: Sequence[Tensor], saved: Sequence[Any], needs: Sequence[bool], dry: bool
) -> Tensors:
    logits, target, class_weight, stats = saved
    out = logits.new_empty(logits.shape)
    if not dry:
        _launch(options, logits, target, class_weight, stats=stats, upstream=grads[:2], out=out)
    return out, None, None


def _rows(options: LossOptions, chunk: Chunk) -> None:
    out = None if chunk.upstream is None else chunk.logits
    _launch(options, chunk.logits, chunk.target, chunk.shared[0], chunk.results, None, chunk.upstream, out, padded=True)


def _chunk(options: LossOptions, chunk: Chunk) -> None:
    if exp_kernels.takes(options, chunk):
        exp_kernels.run(options, chunk)
    else:
        through_logits(_rows, options, chunk)


cross_entropy = differentiable(
    "cross_entropy",
    inputs=3,
    options=LossOptions,
    forward=_forward,
    save=lambda inputs, outputs, extras: (*inputs, *extras),
    backward=_backward,
)
_steps = Steps(_chunk, rescale_in_triton, lambda options, dtype: 0)
_scalar_loss = chunked_loss("linear_cross_entropy", LossOptions, _steps, shared=1, results=3)


def linear_cross_entropy(
    options: LossOptions,
    x: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    factors: Tensor | None,
    budget: int,
    shard: Shard | None,
) -> tuple[Tensor, ...]:
    if factors is None:
        return token_losses(split, options, x, target, class_weight, weight, bias, budget, shard)
    return _scalar_loss(options, budget, factors, x, weight, bias, target != options.ignore_index, target, class_weight)
