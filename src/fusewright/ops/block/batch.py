"""The tokens of a forward pass that count, flat, and the keys that each one sees. All layers with one mask share it."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.attention.bounds import are_ordered, from_runs
from fusewright.ops.attention.plan import AttentionPlan
from fusewright.ops.split import Split

_LEAST_STEP = 128
"""The rows of a product's tile, so that rounding up to it costs the products little."""


class Batch:
    """A token counts if a query sees it, or if its own result is read. The others are left out, and come back as zeros.

    It comes from the mask itself, so nothing depends on how the model made that. It reads the device once.
    """

    def __init__(self, rows: int, length: int, device: torch.device) -> None:
        """Causal rows, in which every token counts."""
        self.rows, self.length, self.count, self.device, self.is_causal = rows, length, rows * length, device, True
        self.order: Tensor | None = None
        """For each flat token, its place in the rows laid end to end. None if that is its own."""
        self.places: Any = None
        """The reverse, with -1 for a token that is left out."""
        self.has_runs = True
        """Whether attention's kernels can take it: each query sees one run of flat tokens."""
        self.has_blind = False
        """Whether a token that counts sees no key."""
        self.split: Split | None = None
        """If its rows are one rank's share."""
        self._tables: tuple[Any, ...] = (None,)
        self._filled: dict[int, Batch] = {}

    @cached_property
    def bounds(self) -> Tensor:
        """As attention's kernels take them, with an axis for the queries and the keys."""
        token = torch.arange(self.count, dtype=torch.int32, device=self.device)
        start = token - token % self.length
        return (
            torch.stack([start, token + 1, token, start + self.length], 1).view(-1, 2, 2).transpose(0, 1).contiguous()
        )

    @classmethod
    def of_mask(cls, mask: Tensor, read: Tensor | None, for_kernels: bool) -> "Batch":
        """`mask` is `[rows, queries, keys]`. `read` marks the results that are read, if not all are."""
        if for_kernels:
            from fusewright.ops.attention.mask_kernel import extents
        runs = extents(mask) if for_kernels else mask.any(2).reshape(1, -1)
        return cls._of_runs(mask.any(1), read, runs)

    @classmethod
    def of_plan(cls, plan: AttentionPlan, real: Tensor | None, read: Tensor | None) -> "Batch":
        """For a mask that was never built."""
        (rows, length, _), device = plan._pattern.shape, plan._pattern.device
        if plan._pattern.causal:
            return cls(rows, length, device)
        first, last = (edge.flatten().int() for edge in plan._pattern.runs())
        keys = first.new_ones((rows, length)) if real is None else real
        return cls._of_runs(keys, read, torch.stack([first, last - 1, last - first]))

    @classmethod
    def of_share(cls, split: Split, plan: AttentionPlan) -> "Batch":
        """Every token counts, and the bounds are those of the whole rows."""
        self = cls(split.rows, split.own, plan._pattern.device)
        self.split, self.is_causal = split, plan._pattern.causal
        self.bounds = plan._pattern.intervals().bounds.view(2, -1, 2)
        return self

    @classmethod
    def _of_runs(cls, keys: Tensor, read: Tensor | None, runs: Tensor) -> "Batch":
        """`keys` marks those that are seen. `runs` has each query's first key, last key and count, or the count."""
        self, keys = cls(len(keys), keys.shape[1], keys.device), keys.reshape(1, -1)
        facts = [keys.int(), torch.ones_like(keys) if read is None else read.reshape(1, -1), runs]
        found = torch.cat(facts).cpu().numpy()
        seen, row = found[0] != 0, np.arange(self.count) // self.length
        order = np.flatnonzero(seen | (found[1] != 0) | (not seen.any()))
        bounds = _bounds(order, row * self.length, *found[2:]) if len(runs) == 3 else None
        self.count, self.has_runs, self.is_causal = len(order), bounds is not None, False
        self.has_blind = not found[-1][order].all()
        if self.count < len(row):
            self.order, self.places = (_sent(array, keys) for array in (order, _places(order, len(row))))
        if bounds is not None:
            self.bounds = _sent(bounds, keys)
        return self

    @property
    def round_size(self) -> int:
        """The count, rounded up to one of a few sizes."""
        if self.is_causal and not self.length % _LEAST_STEP:
            return self.count
        return self.count + -self.count % max(_LEAST_STEP, 2 ** self.count.bit_length() // 8)

    def filled_to(self, size: int) -> "Batch":
        """For the kernels alone. The added tokens are zeros, and see nothing."""
        if not (spare := size - self.count):
            return self
        if size not in self._filled:
            other = self._filled[size] = Batch(self.rows, self.length, self.device)
            order, places = self.order, self.places
            if order is None:
                order = places = torch.arange(self.count, dtype=torch.int32, device=self.device)
            other.order, other.places = F.pad(order, (0, spare), value=-1), places
            other.bounds = F.pad(self.bounds, (0, 0, 0, spare))
        return self._filled[size]

    @property
    def left_out(self) -> int:
        return self.rows * self.length - self.count

    def flat(self, x: Tensor) -> Tensor:
        """From `[rows or 1, length, ...]` to `[1, count, ...]`, in operators that autograd follows."""
        x = x.expand(self.rows, *x.shape[1:]).flatten(0, 1)
        return (x if self.order is None else x.index_select(0, self.order))[None]

    def padded(self, x: Tensor) -> Tensor:
        """The reverse. With padding it is no view, of which FSDP2 would warn."""
        if self.order is None:
            return x.squeeze(0).unflatten(0, (self.rows, self.length))
        rows = x.new_zeros((self.rows, self.length, *x.shape[2:]))
        return rows.index_put_((self.order // self.length, self.order % self.length), x.squeeze(0))

    def flat_tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """For the kernels. Each layer gets the same tables, so the last result is kept."""
        if self.order is None:  # views, since assigning to their `.data` must not reach a layer that has already run
            return cos.detach().contiguous(), sin.detach().contiguous()
        key = [(t.data_ptr(), t.shape, t.stride(), 0 if t.is_inference() else t._version) for t in (cos, sin)]
        if self._tables[0] != key:
            from fusewright.ops.block.row_kernels import take

            flat = tuple(take(t.expand(self.rows, -1, -1).contiguous(), self.order)[None] for t in (cos, sin))
            self._tables = key, flat, cos.detach(), sin.detach()
        return self._tables[1]  # type: ignore[no-any-return]


def _sent(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).to(like.device)


def _places(order: np.ndarray, total: int) -> np.ndarray:
    places = np.full(total, -1)
    places[order] = np.arange(len(order))
    return places


def _bounds(
    order: np.ndarray, starts: np.ndarray, first: np.ndarray, last: np.ndarray, count: np.ndarray
) -> np.ndarray | None:
    """None unless each query's keys are one run in this order. The other arrays have an entry for each padded token."""
    places, sees = _places(order, len(starts)), count[order] > 0
    begin, end = (np.where(sees, places[starts[order] + key[order] * sees], 0) for key in (first, last))
    end += sees
    if (end - begin != count[order]).any():
        return None
    runs = torch.from_numpy(begin), torch.from_numpy(end), len(order)
    return from_runs(*runs).numpy().reshape(2, -1, 2) if are_ordered(*runs) else None
