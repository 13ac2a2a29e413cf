"""The runs that attention's kernels read: `[queries + keys, 2]` in int32, among flat tokens.

A query's row is the `[first, last)` of the keys that it sees. A key's is that of the queries which see it, and of any
blind ones between them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def _edges(first: Tensor, last: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """The earliest beginning from each query on, and the latest end up to it. Blind queries do not count."""
    blind = last <= first
    return first.masked_fill(blind, keys).flip(0).cummin(0).values.flip(0), last.masked_fill(blind, 0).cummax(0).values


def are_ordered(first: Tensor, last: Tensor, keys: int) -> Tensor:
    """Whether no query that sees begins or ends before an earlier one does. Only such runs have bounds."""
    begins, ends = _edges(first, last, keys)
    return ((last <= first) | ((ends == last) & (begins == first))).all()


def from_runs(first: Tensor, last: Tensor, keys: int) -> Tensor:
    key = torch.arange(keys, device=first.device, dtype=first.dtype)
    latest, earliest = (torch.searchsorted(edges, key, right=True) for edges in _edges(first, last, keys))
    return torch.stack([torch.cat([first, earliest]), torch.cat([last, latest])], 1).int()


def _of_spans(own: Tensor, token: Tensor, causal: bool) -> Tensor:
    """For spans that attend to themselves, `[tokens, 2]`. It takes a quarter of the launches of `of_rows`."""
    both = own.expand(2, -1, -1).int()
    if causal:
        both[0, :, 1], both[1, :, 0] = own[:, 1].minimum(token[1:]), own[:, 1].minimum(token[:-1])
    return both.reshape(-1, 2)


def of_documents(edges: Tensor, tokens: int, causal: bool) -> Tensor:
    token = torch.arange(tokens + 1, device=edges.device)
    own = F.pad(edges.unfold(0, 2, 1), (0, 0, 1, 1))[torch.searchsorted(edges, token[:-1], right=True)]
    return _of_spans(own, token, causal)


def of_padded_rows(real: Tensor, causal: bool) -> Tensor:
    """Each row's `real` tokens lie side by side, and attend to themselves."""
    token = torch.arange(real.numel() + 1, device=real.device)
    begin = real.view(torch.uint8).argmax(1) + token[: -1 : real.shape[1]]
    own = torch.stack([begin, begin + real.sum(1)], 1)[:, None] * real[..., None]
    return _of_spans(own.flatten(0, 1), token, causal)


def of_rows(
    first: Tensor, last: Tensor, real: Tensor | None, batch: int, keys: int, adjacent: bool
) -> tuple[Tensor, Tensor]:
    """From runs within rows, whose keys count only where they are `real`.

    Unless those are `adjacent`, the bounds apply after the permutation of the flat keys that is returned too.
    """
    starts = torch.arange(0, batch * keys, keys, device=first.device)[:, None]
    edges, order = [first, last], first.new_empty(0)
    if real is not None and adjacent:
        begin = real.to(torch.uint8).argmax(1, keepdim=True)
        edges = [edge.clamp(begin, begin + real.sum(1, keepdim=True)) for edge in edges]
    elif real is not None:
        places, order = torch.arange(keys, device=first.device).where(real, keys).contiguous().sort(stable=True)
        edges = [torch.searchsorted(places, edge.expand(batch, -1).contiguous()) for edge in edges]
        order = (starts + order).flatten()
    first, last = ((starts + edge).flatten() for edge in edges)
    return from_runs(first, last, batch * keys), order


unseen_of_rows = torch.library.custom_op("fusewright::attention_bounds", of_rows, mutates_args=())
"""Inductor fails on these searches."""


@unseen_of_rows.register_fake
def _(first: Tensor, last: Tensor, real: Tensor | None, batch: int, keys: int, adjacent: bool) -> tuple[Tensor, Tensor]:
    found = first.new_empty((batch * (first.shape[1] + keys), 2), dtype=torch.int32)
    return found, first.new_empty(0 if real is None or adjacent else batch * keys)
