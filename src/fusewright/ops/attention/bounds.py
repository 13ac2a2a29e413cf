"""The runs that attention's kernels read: `[queries + keys, 2]` in int32, among flat tokens.

A query's row is the `[first, last)` of the keys that it sees. A key's is that of the queries which see it, and of any
blind ones between them.
"""

import torch
from torch import Tensor


def from_runs(first: Tensor, last: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """The bounds, and whether they are right: no query that sees may begin or end before an earlier one does."""
    blind, key = last <= first, torch.arange(keys, device=first.device, dtype=first.dtype)
    ends = last.masked_fill(blind, 0).cummax(0).values
    begins = first.masked_fill(blind, keys).flip(0).cummin(0).values.flip(0)
    earliest, latest = (torch.searchsorted(edges, key, right=True) for edges in (ends, begins))
    bounds = torch.stack([torch.cat([first, earliest]), torch.cat([last, latest])], 1).int()
    return bounds, (blind | ((ends == last) & (begins == first))).all()
