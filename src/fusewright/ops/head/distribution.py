"""From the split of each token's classes to its log-probabilities, entropy and the like, in plain autograd.

The picked classes and each rank's rest are the parts of one small softmax, so one formula serves any number of ranks.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common import without_autocast
from fusewright.ops.head import sharding
from fusewright.ops.head.chunks import counted_rows
from fusewright.ops.head.sharding import Shard
from fusewright.ops.head.tiles import Split, SplitOptions, Splitter
from fusewright.ops.head.transform import LOW, transformed
from fusewright.runtime.device import may_wait


class Distribution(NamedTuple):
    """For each token; 0 where it is not counted, and -1 in `top1`. What the options do not ask for is None."""

    log_probs: Tensor
    """`[tokens, ids]`, with 0 for an id of -1."""
    rest: Tensor
    """The log-probability of all other classes together; about LOW if there are none."""
    logsumexp: Tensor
    entropy: Tensor | None
    mean_logit: Tensor | None
    """Of each logit times its class weight."""
    top1: Tensor | None


def _distinct(ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """The ids with -1 for each repeat, and where in those to find each of the given ones."""
    if ids.shape[1] == 1:
        return ids, None
    ordered = ids.sort(1).values.contiguous()
    repeats = F.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0))
    return ordered.masked_fill(repeats, -1), torch.searchsorted(ordered, ids.contiguous())


def _normalised(parts: Tensor) -> tuple[Tensor, Tensor]:
    """log_softmax and logsumexp. The largest part is kept out of the sum, so that 1 - p survives where p nears 1."""
    peak, at = parts.max(1, keepdim=True)
    largest = torch.arange(parts.shape[1], device=parts.device) == at
    shifted = (parts - peak).masked_fill(largest, 0)
    log_mass = shifted.exp().masked_fill(largest, 0).sum(1, keepdim=True).log1p()
    return shifted - log_mass, (peak + log_mass)[:, 0]


def _split_over_ranks(
    split: Splitter, options: SplitOptions, x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor,
    class_weight: Tensor | None, shard: Shard | None,
) -> Split:  # fmt: skip
    """The summaries get a second dimension, for the ranks."""
    if shard is None:
        found = split(options, x, weight, bias, ids, class_weight)
        return Split(found.picked, *(part[:, None] for part in found[1:]))
    mine = None if class_weight is None else class_weight[shard.first : shard.first + weight.shape[0]]
    found = split(options, sharding.replicated(x, shard), weight, bias, ids - shard.first, mine)
    summaries = sharding.side_by_side(torch.stack(found[1:5])[..., None], shard)
    top1 = sharding.side_by_side(found.top1[:, None] + shard.first, shard) if options.top1 else found.top1
    return Split(sharding.summed(found.picked, shard), summaries[0], summaries[1], summaries[2], summaries[3], top1)


def _combine(
    options: SplitOptions, split: Split, ids: Tensor, class_weight: Tensor | None, classes: int
) -> Distribution:
    absent, count = ids < 0, ids.shape[1]
    logits = transformed(split.picked, options.scale, options.softcap)
    present = logits.masked_fill(absent, -torch.inf)
    peaks = torch.cat([present, split.peak], 1)
    highest = peaks.detach().amax(1, keepdim=True)
    log_probs, log_mass = _normalised(peaks - highest + F.pad(split.log_mass, (count, 0)))
    entropy = mean_logit = top1 = None
    if options.entropy:
        entropy = (log_probs.exp() * (F.pad(split.entropy, (count, 0)) - log_probs.clamp(min=LOW))).sum(1)
    if options.total:
        weighted = logits if class_weight is None else logits * class_weight[ids.clamp(min=0)]
        mean_logit = (weighted.sum(1) + split.total.sum(1)) / classes
    if options.top1:
        top1 = torch.cat([ids, split.top1], 1).masked_fill(peaks < highest, classes).amin(1)
    rest = log_probs[:, count] if log_probs.shape[1] == count + 1 else log_probs[:, count:].logsumexp(1)
    return Distribution(
        log_probs[:, :count].masked_fill(absent, 0), rest, highest[:, 0] + log_mass, entropy, mean_logit, top1
    )


def distribution(
    split: Splitter,
    options: SplitOptions,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    counted: Tensor,
    class_weight: Tensor | None,
    shard: Shard | None,
) -> Distribution:
    """x is `[tokens, hidden]`, and ids `[tokens, any number]`, with -1 for padding."""
    classes = weight.shape[0] if shard is None else shard.classes
    ids = torch.where(counted[:, None], ids.clamp(-1, classes - 1), -1)
    if shard is not None:
        sharding.check_same_tokens(x, [ids, counted], shard)
    # An ignored token may hold anything, and a zero gradient times its NaN would reach the weight.
    live, masked = counted_rows(counted, below=1.0), not may_wait(counted)
    if live is not None:
        x, ids = x.index_select(0, live), ids.index_select(0, live)
    elif masked:
        x = torch.where(counted[:, None], x, 0)

    def for_all_tokens(part: Tensor) -> Tensor:
        fill = 0 if part.is_floating_point() else -1
        if live is None:
            return torch.where(counted if part.dim() == 1 else counted[:, None], part, fill) if masked else part
        return part.new_full((counted.shape[0], *part.shape[1:]), fill).index_copy(0, live, part)

    with without_autocast(x):
        ids, places = _distinct(ids)
        parts = _split_over_ranks(split, options, x, weight, bias, ids, class_weight, shard)
        found = _combine(options, parts, ids, class_weight, classes)
        log_probs = found.log_probs if places is None else found.log_probs.gather(1, places)
        return Distribution(*(None if part is None else for_all_tokens(part) for part in (log_probs, *found[1:])))  # type: ignore[arg-type]
