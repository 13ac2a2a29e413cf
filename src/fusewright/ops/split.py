"""Rows whose tokens are split over the ranks of a process group, in the ranks' order. The shares may be uneven."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops import packing


class Split(NamedTuple):
    group: Any
    rank: int
    rows: int
    lengths: tuple[int, ...]
    """Each rank's tokens of a row."""

    @classmethod
    def of(cls, group: Any, x: Tensor) -> "Split":
        """For a share of `[rows, tokens, ...]`. Without a group, one rank has it all. With one, it waits for them."""
        rows, tokens = x.shape[:2]
        if group is None:
            return cls(None, 0, rows, (tokens,))
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"the group is a {type(group).__name__}; pass a ProcessGroup, such as mesh.get_group()")
        counts, lengths = _gathered(torch.tensor([rows, tokens], device=x.device), group).T.tolist()
        if len(set(counts)) > 1:
            raise ValueError(f"the ranks have {counts} rows; each must have its share of the same rows")
        return cls(group, group.rank(), rows, tuple(lengths))

    @property
    def ranks(self) -> int:
        return len(self.lengths)

    @property
    def own(self) -> int:
        return self.lengths[self.rank]

    @property
    def start(self) -> int:
        return sum(self.lengths[: self.rank])

    @property
    def total(self) -> int:
        return sum(self.lengths)

    def gathered(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked. Its gradient is the sum of what all ranks make of it."""
        return x[None] if self.group is None else _Gather.apply(x, self.group)  # type: ignore[no-any-return]

    def joined(self, x: Tensor) -> Tensor:
        """The whole rows, from shares of `[rows or 1, tokens]`."""
        shares = self.gathered(F.pad(x.expand(self.rows, -1), (0, max(self.lengths) - self.own)))
        return torch.cat([share[:, :length] for share, length in zip(shares, self.lengths, strict=True)], 1)


def _gathered(x: Tensor, group: Any) -> Tensor:
    found = x.new_empty((group.size(), *x.shape))
    dist.all_gather(list(found.unbind(0)), x.contiguous(), group)
    return found


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _gathered(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        dist.all_reduce(grad := grad.clone(memory_format=torch.contiguous_format), group=ctx.group)
        return grad[ctx.group.rank()], None


class Pieces(NamedTuple):
    """The pieces of sequences that one rank holds, with its rows laid end to end. Each row has at least one."""

    split: Split
    cu_seqlens: Tensor
    first: Tensor
    """Each row's first piece, which may go on from an earlier rank."""
    last: Tensor
    before: Tensor
    """For each row, the tokens of its first piece's sequence that earlier ranks hold."""
    ends: tuple[int, int]
    """On the host: the last of `first`, and the first of `last`."""

    @classmethod
    def of(cls, split: Split, edges: Sequence[Sequence[int]], device: torch.device) -> "Pieces":
        """`edges` are the boundaries in each whole row. Only a single row may have tokens outside them."""
        low, high = split.start, split.start + split.own
        bounds: list[int] = []
        facts = []
        for row, known in enumerate(edges):
            begin, end = (min(max(edge, low), high) for edge in (known[0], known[-1]))
            begins = [begin, *sorted({edge for edge in known if begin < edge < end})]
            before = low - known[bisect_right(known, low) - 1] if known[0] <= low < known[-1] else 0
            facts.append((len(bounds), len(bounds) + len(begins) - 1, before))
            bounds += [row * split.own + edge - low for edge in begins]
        bounds.append((len(edges) - 1) * split.own + end - low)
        first, last, earlier = torch.tensor(facts, device=device).T
        cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=device)
        return cls(split, cu_seqlens, first, last, earlier, (facts[-1][0], facts[0][1]))

    @classmethod
    def of_starts(cls, split: Split, starts: Tensor) -> "Pieces":
        """`starts` is `[rows, all tokens]`, and True where a sequence follows another."""
        edges = [[0, *row.nonzero()[:, 0].tolist(), split.total] for row in starts.cpu()]
        return cls.of(split, edges, starts.device)

    def initial(self, states: Tensor) -> Tensor:
        """A state for each piece, from one for each row. Those that begin a sequence get zeros."""
        states = torch.where((self.before > 0).view(-1, *[1] * (states.dim() - 1)), states, 0)
        return states.new_zeros((len(self.cu_seqlens) - 1, *states.shape[1:])).index_copy(0, self.first, states)


Group = dist.ProcessGroup | Pieces | None
"""An op's `group` argument."""


def pieces_for(group: Group, x: Tensor, cu_seqlens: Tensor | None, wants_states: bool) -> Pieces:
    """For an op's arguments. A model works out the `Pieces` once, and passes them as the group."""
    if wants_states:
        raise ValueError("with a group, the ranks pass the states; give no initial state or cache, and ask for none")
    if isinstance(group, Pieces):
        return group
    packing.count_sequences(cu_seqlens, "the input", x, check_values=False)
    split = Split.of(group, x)
    if cu_seqlens is None:
        return Pieces.of(split, [[0, split.total]] * split.rows, x.device)
    packing.check_bounds(cu_seqlens := cu_seqlens.cpu(), split.total)
    return Pieces.of(split, [cu_seqlens.tolist()], x.device)
