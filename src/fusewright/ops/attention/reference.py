"""The `torch` backend of `attention`, and its definition. Long rows go a tile of queries at a time."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusewright.ops.attention.options import AttentionOptions
from fusewright.ops.attention.pattern import Pattern, Span
from fusewright.ops.common import compute_dtype, without_autocast
from fusewright.runtime.dispatch import under_transform

MOST_SCORES, _LEAST_QUERIES = 2**23, 16


def _tile(
    options: AttentionOptions, pattern: Pattern, spans: tuple[Span, Span], q: Tensor, k: Tensor, v: Tensor, sinks: Any,
    watched: Any = None,
) -> Tensor:  # fmt: skip
    """`watched` is the pattern's mask, so that a checkpoint refuses one that has been written to."""
    (batch, heads, queries, size), (_, shared, keys, _), wide = q.shape, k.shape, compute_dtype(q.dtype)
    mask, blind = pattern.part(wide, *spans)
    grouped = batch, shared, heads // shared * queries
    with without_autocast(q):
        logits = (q.to(wide) * options.scale).reshape(*grouped, size) @ k.to(wide).mT
        logits = logits.view(batch, heads, queries, keys)
        if options.softcap:
            logits = (logits / options.softcap).tanh() * options.softcap
        if mask is not None:
            logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else logits + mask
        if sinks is not None:
            logits = torch.cat([logits, sinks.to(wide)[:, None, None].expand(batch, heads, queries, 1)], 3)
        weights = F.dropout(logits.softmax(3)[..., :keys], options.dropout)
        y = (weights.reshape(*grouped, keys) @ v.to(wide)).view(batch, heads, queries, v.shape[3])
    return (y if blind is None else torch.where(blind, 0, y)).to(q.dtype)


def attention(options: AttentionOptions, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> Tensor:
    """Each tile's scores are made again in the backward pass."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if batch * heads * queries * keys <= MOST_SCORES or queries <= _LEAST_QUERIES or under_transform():
        return _tile(options, pattern, ((0, queries), (0, keys)), q, k, v, sinks)
    step, wide = max(_LEAST_QUERIES, MOST_SCORES // (batch * heads * keys)), compute_dtype(q.dtype)
    tiles: list[Tensor] = []
    k, v = k.to(wide), v.to(wide)  # so that the tiles' gradients are summed before they are rounded
    sinks = None if sinks is None else sinks.to(wide)
    for some, (first, last) in zip(q.split(step, 2), pattern.spans(step), strict=True):
        top = len(tiles) * step
        run = partial(_tile, options, pattern, ((top, top + some.shape[2]), (first, last)))
        tensors = some, k[:, :, first:last], v[:, :, first:last], sinks, pattern.mask
        tiles.append(checkpoint(run, *tensors, use_reentrant=False) if torch.is_grad_enabled() else run(*tensors))
    return torch.cat(tiles, 2)
