"""Attention over rows that are split over ranks. They trade tokens for heads, so each has whole rows and equal work."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusewright.ops.attention.api import attention
from fusewright.ops.common import autocast_operands
from fusewright.ops.split import Split


def copies_of_keys(split: Split, heads: int, key_heads: int) -> int:
    """How many ranks need each head of k and v."""
    if heads % split.ranks:
        raise ValueError(f"attention's {heads} heads do not divide among {split.ranks} ranks; choose a divisor of them")
    return math.lcm(key_heads, split.ranks) // key_heads


def _traded(split: Split, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
    found = x.new_empty((sum(received), *x.shape[1:]))
    dist.all_to_all_single(found, x.contiguous(), received, sent, split.group)
    return found


def _counts(split: Split) -> tuple[list[int], list[int]]:
    return [split.rows * split.own] * split.ranks, [split.rows * length for length in split.lengths]


def by_heads(split: Split, x: Tensor, copies: int = 1) -> Tensor:
    """From `[own tokens, heads, size]` to `[all tokens, own heads, size]`. Both have their rows end to end."""
    x = x if copies == 1 else x.repeat_interleave(copies, 1)
    own, each = _counts(split)
    x = _traded(split, x.unflatten(1, (split.ranks, -1)).transpose(0, 1).flatten(0, 1), own, each)
    if split.rows == 1:
        return x
    shares = [share.unflatten(0, (split.rows, n)) for share, n in zip(x.split(each), split.lengths, strict=True)]
    return torch.cat(shares, 1).flatten(0, 1)


def by_tokens(split: Split, x: Tensor, copies: int = 1) -> Tensor:
    """The reverse, which adds up the copies."""
    if split.rows > 1:
        shares = x.unflatten(0, (split.rows, split.total)).split(list(split.lengths), 1)
        x = torch.cat([share.flatten(0, 1) for share in shares])
    own, each = _counts(split)
    x = _traded(split, x, each, own).unflatten(0, (split.ranks, own[0])).transpose(0, 1).flatten(1, 2)
    return x.contiguous() if copies == 1 else x.unflatten(1, (-1, copies)).sum(2)


def own_heads(split: Split, values: Tensor | None) -> Tensor | None:
    return None if values is None else values.view(split.ranks, -1)[split.rank]


class _Trade(torch.autograd.Function):
    """One node for q, k and v, so that every rank trades them in one order."""

    @staticmethod
    def forward(ctx: Any, split: Split, ways: Any, copies: Sequence[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = split, ways[::-1], copies
        return tuple(ways[0](split, x, count) for x, count in zip(tensors, copies, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_Trade.apply(*ctx.call, *grads)


@torch._disable_dynamo
def across_ranks(split: Split, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, **options: Any) -> Tensor:
    """`attention` on this rank's share, with a `plan` for the whole rows."""
    if split.ranks == 1:
        return attention(q, k, v, sinks=sinks, **options)
    copies = copies_of_keys(split, q.shape[1], k.shape[1])
    flat = [x.transpose(1, 2).flatten(0, 1) for x in autocast_operands(q, k, v)]
    traded = _Trade.apply(split, (by_heads, by_tokens), (1, copies, copies), *flat)
    heads = [x.unflatten(0, (split.rows, split.total)).transpose(1, 2) for x in traded]
    y = attention(*heads, sinks=own_heads(split, sinks), **options).transpose(1, 2).flatten(0, 1)
    (y,) = _Trade.apply(split, (by_tokens, by_heads), (1,), y)
    return y.unflatten(0, (split.rows, split.own)).transpose(1, 2)
