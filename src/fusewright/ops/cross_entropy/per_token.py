"""`linear_cross_entropy` over `linear_log_probs`' tiles, where one pass over whole rows cannot give the gradient."""

import torch
from torch import Tensor

from fusewright.ops.cross_entropy.reference import LossOptions
from fusewright.ops.head.distribution import distribution
from fusewright.ops.head.sharding import Shard
from fusewright.ops.head.tiles import SplitOptions, Splitter


def token_losses(
    split: Splitter,
    options: LossOptions,
    x: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    budget: int,
    shard: Shard | None,
) -> tuple[Tensor, ...]:
    smoothing, counted = options.label_smoothing, target != options.ignore_index
    chosen = SplitOptions(options.logit_scale, options.softcap, False, smoothing > 0, options.accuracy, budget)
    found = distribution(
        split, chosen, x, weight, bias, target[:, None], counted, class_weight if smoothing else None, shard
    )
    loss = 0 - found.log_probs[:, 0]
    if class_weight is not None:
        loss = loss * class_weight[target.clamp(0, class_weight.shape[0] - 1)]
    if found.mean_logit is not None:
        spread = found.logsumexp * (1.0 if class_weight is None else class_weight.mean()) - found.mean_logit
        loss = (1 - smoothing) * loss + smoothing * spread
    z = found.logsumexp.square() if options.z_loss else torch.zeros_like(loss)
    return loss, z, torch.zeros_like(loss) if found.top1 is None else (counted & (found.top1 == target)).to(loss.dtype)
