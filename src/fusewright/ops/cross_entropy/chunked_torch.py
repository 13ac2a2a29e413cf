"""The torch backend of `linear_cross_entropy`: the chunk loop with a row step in plain PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusewright.ops.common import compute_dtype
from fusewright.ops.cross_entropy import reference
from fusewright.ops.cross_entropy.per_token import token_losses
from fusewright.ops.cross_entropy.reference import LossOptions
from fusewright.ops.head.chunks import chunk_tokens
from fusewright.ops.head.rows import Chunk, Steps, chunked_loss, rescale_in_torch, through_logits
from fusewright.ops.head.sharding import Shard
from fusewright.ops.head.transform import transform_
from fusewright.ops.log_probs.reference import split


def _rows(options: LossOptions, chunk: Chunk) -> None:
    """The reference's formula and its gradient, in place, so that a chunk needs no temporaries of its own size."""
    logits, target, class_weight = chunk.logits, chunk.target, chunk.shared[0]
    results, upstream = chunk.results, chunk.upstream
    x = logits.to(compute_dtype(logits.dtype))
    classes, smoothing = x.shape[1], options.label_smoothing
    counted = chunk.counted
    index = target.clamp(0, classes - 1)[:, None]
    slope = transform_(x, options.logit_scale, options.softcap, want_slope=upstream is not None)

    results[2].copy_(counted & (x.argmax(1) == target)) if options.accuracy else results[2].zero_()
    peak = x.amax(1)
    x.sub_(peak[:, None])
    picked = x.gather(1, index)[:, 0]
    if smoothing:
        mean_weight = 1.0 if class_weight is None else class_weight.mean()
        mean_logit = (
            x.mean(1) if class_weight is None else torch.mv(x, class_weight, out=torch.empty_like(peak)) / classes
        )
    total = x.exp_().sum(1)
    log_total = total.log()
    lse = peak + log_total

    hard = (1 - smoothing) * (torch.ones_like(peak) if class_weight is None else class_weight[index[:, 0]])
    loss, mass = hard * (log_total - picked), hard
    if smoothing:
        loss, mass = loss + smoothing * (mean_weight * log_total - mean_logit), hard + smoothing * mean_weight
    results[0].copy_(torch.where(counted, loss, 0))
    results[1].copy_(torch.where(counted, lse.square(), 0)) if options.z_loss else results[1].zero_()
    if upstream is None:
        return

    scale = torch.where(counted, upstream[0], 0) * options.logit_scale
    mass = mass * scale
    if options.z_loss:
        mass = mass + torch.where(counted, 2 * options.logit_scale * upstream[1] * lse, 0)
    x.mul_((mass / total)[:, None])
    x.scatter_(1, index, x.gather(1, index) - (scale * hard)[:, None])
    if smoothing and class_weight is None:
        x.sub_(scale[:, None], alpha=smoothing / classes)
    elif smoothing and class_weight is not None:
        x.addcmul_(scale[:, None], class_weight, value=-smoothing / classes)
    if slope is not None:
        x.mul_(slope)
    if x is not logits:
        logits.copy_(x)


def _scratch(options: LossOptions, dtype: torch.dtype) -> int:
    wide = compute_dtype(dtype)
    return wide.itemsize * ((dtype is not wide) + bool(options.softcap))


_steps = Steps(partial(through_logits, _rows), rescale_in_torch, _scratch)
_scalar_loss = chunked_loss("linear_cross_entropy_torch", LossOptions, _steps, shared=1, results=3)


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
    if factors is not None:
        counted = target != options.ignore_index
        return _scalar_loss(options, budget, factors, x, weight, bias, counted, target, class_weight)
    if not target.is_floating_point():
        return token_losses(split, options, x, target, class_weight, weight, bias, budget, shard)

    # Probabilities are as large as the logits, so this path is plain: checkpointed chunks, with wide parameters so
    # that autograd sums their gradients in float32.
    wide = compute_dtype(x.dtype)
    weight, bias = weight.to(wide), None if bias is None else bias.to(wide)

    def chunk_loss(chunk: Tensor, probabilities: Tensor) -> tuple[Tensor, ...]:
        logits = F.linear(chunk, weight.to(chunk.dtype), None if bias is None else bias.to(chunk.dtype))
        return reference.cross_entropy(options, logits, probabilities, class_weight)

    size = chunk_tokens(x.shape[0], weight, 4 * wide.itemsize, budget)
    chunks = zip(x.split(size), target.split(size), strict=True)
    results = [checkpoint(chunk_loss, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    return tuple(torch.cat([result[part] for result in results]) for part in range(3))
