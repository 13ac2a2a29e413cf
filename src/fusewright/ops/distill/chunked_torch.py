"""The torch backend of `linear_jsd`: the row loop with a step in plain PyTorch."""

import math
from functools import partial

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype
from fusewright.ops.distill.teacher import DistillOptions, teacher_logits
from fusewright.ops.head.rows import Chunk, Steps, chunked_loss, rescale_in_torch, through_logits
from fusewright.ops.head.transform import LOW, transform_


def _weighted_gap_(log_probs: Tensor, probabilities: Tensor, others: Tensor) -> Tensor:
    return log_probs.sub_(others).mul_(probabilities).masked_fill_(probabilities == 0, 0)


def _rows(options: DistillOptions, chunk: Chunk) -> None:
    """The reference's formula, and its gradient u - q·Σu, where u is the derivative by log q."""
    wide, beta = compute_dtype(chunk.x.dtype), options.beta
    log_q, log_p = chunk.logits.to(wide), teacher_logits(chunk).to(wide)
    slope = transform_(log_q, options.scale, options.softcap, want_slope=chunk.upstream is not None)
    transform_(log_p, options.teacher_scale, options.teacher_softcap)
    log_q, log_p = log_q.log_softmax(1), log_p.log_softmax(1)
    if beta == 0:
        p = log_p.exp()
        loss, u = _weighted_gap_(log_p, p, log_q).sum(1), p.neg_()
        q = log_q.exp_()
    elif beta == 1:
        q = log_q.exp()
        u = _weighted_gap_(log_q, q, log_p)
        loss = u.sum(1)
    else:
        log_m = log_q.clamp_(min=LOW) + math.log1p(-beta)
        torch.logaddexp(log_m, log_p.clamp_(min=LOW) + math.log(beta), out=log_m)
        loss = beta * log_p.exp().mul_(log_p.sub_(log_m)).sum(1)
        q = torch.exp(log_q, out=log_p)
        u = log_q.sub_(log_m).mul_(q).mul_(1 - beta)
        loss += u.sum(1)
    chunk.results[0].copy_(torch.where(chunk.counted, loss, 0))
    if chunk.upstream is not None:
        u.addcmul_(q, u.sum(1, keepdim=True), value=-1).mul_(options.scale * chunk.upstream[0][:, None])
        chunk.logits.copy_((u if slope is None else u.mul_(slope)).masked_fill_(~chunk.counted[:, None], 0))


def _scratch(options: DistillOptions, dtype: torch.dtype) -> int:
    return compute_dtype(dtype).itemsize * (4 + bool(options.softcap))


_steps = Steps(partial(through_logits, _rows), rescale_in_torch, _scratch)
linear_jsd = chunked_loss("linear_jsd_torch", DistillOptions, _steps, shared=2, results=1)
