"""The torch backend of `linear_log_probs`: the tile loop's steps in plain PyTorch, in place."""

from functools import partial

import torch
from torch import Tensor

from fusewright.ops.common import compute_dtype
from fusewright.ops.head.chunks import project
from fusewright.ops.head.distribution import distribution
from fusewright.ops.head.tiles import Running, SplitOptions, Tile, TileSteps, Upstream, tiled_split
from fusewright.ops.head.transform import LOW, transform_


def _wide_logits(tile: Tile) -> tuple[Tensor, Tensor]:
    """With the spare columns, and without."""
    project(tile.x, tile.weight, tile.bias, tile.logits)
    spacious = tile.scratch.to(compute_dtype(tile.x.dtype))
    return spacious, spacious[:, : tile.weight.shape[0]]


def _fold(options: SplitOptions, tile: Tile, running: Running) -> None:
    (spacious, z), (inside, column) = _wide_logits(tile), tile.columns()
    picked, peak, mass, moment, total, top1 = (part[tile.rows] for part in running)
    torch.where(inside, spacious.gather(1, column), picked, out=picked)
    transform_(z, options.scale, options.softcap)
    if options.total:
        spacious.scatter_(1, column, 0)
        total.add_(z.sum(1)) if tile.class_weight is None else total.addmv_(z, tile.class_weight)
    spacious.scatter_(1, column, LOW)
    if options.top1:
        best, at = z.max(1)
        torch.where(best > peak, at + tile.left, top1, out=top1)
    else:
        best = z.amax(1)
    higher = torch.maximum(peak, best)
    drop = peak - higher
    z.sub_(higher[:, None])
    if options.entropy:
        e = z.clamp_(min=LOW).exp()
        moment.add_(drop * mass).mul_(drop.exp()).add_(z.mul_(e).sum(1))
    else:
        e = z.exp_()
    mass.mul_(drop.exp()).add_(e.sum(1))
    peak.copy_(higher)


def _differentiate(options: SplitOptions, tile: Tile, upstream: Upstream) -> Tensor:
    spacious, z = _wide_logits(tile)
    peak, base, pull, spread = (part[tile.rows, None] for part in upstream[1:])
    slope = transform_(z, options.scale, options.softcap, want_slope=True)
    z.sub_(peak)
    if options.entropy:
        e = z.clamp_(min=LOW).exp()
        z.mul_(-options.scale * pull).add_(options.scale * base).mul_(e)
    else:
        z.exp_().mul_(options.scale * base)
    if options.total and tile.class_weight is None:
        z.add_(spread, alpha=options.scale)
    elif options.total and tile.class_weight is not None:
        z.addcmul_(spread, tile.class_weight, value=options.scale)
    if slope is not None:
        z.mul_(slope)
    spacious.scatter_(1, tile.columns()[1], upstream.picked[tile.rows])
    if spacious is not tile.scratch:
        tile.logits.copy_(z)
    return z


def _scratch(options: SplitOptions, dtype: torch.dtype) -> int:
    wide = compute_dtype(dtype)
    return wide.itemsize * ((dtype is not wide) + bool(options.softcap) + options.entropy)


split = tiled_split("linear_log_probs_torch", TileSteps(_fold, _differentiate, _scratch))
linear_log_probs = partial(distribution, split)
