"""Which keys each query sees, in each form that a backend takes."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.ops import packing
from fusewright.ops.attention import spans
from fusewright.ops.attention.spans import Side
from fusewright.runtime.device import may_wait


class Dense(NamedTuple):
    mask: Tensor | None
    """Booleans or floats to add, in four dimensions. A query that sees nothing sees everything here."""
    blind: Tensor | None
    """Those queries, whose results must be zeroed."""


class Pattern:
    def __init__(self, shape: tuple[int, int, int], device: torch.device, causal: bool, mask: Tensor | None) -> None:
        self.shape, self.device, self.mask = shape, device, mask
        self.causal = causal if shape[1] > 1 else False
        self.real: tuple[Tensor | None, Tensor | None] = None, None
        """Of the queries and the keys."""
        self.packed: tuple[Tensor, Tensor] | None = None
        self.aligned = True
        """Whether the causal mask among the real tokens alone is the one among all."""
        self._adjacent = False
        self.trailing = False
        """Whether all padding follows the real tokens."""
        self.work: float | None = None
        """The share of the query and key pairs that lie within a sequence, if the host knows it."""
        self._longest = shape[1:]
        self._kept: dict[Any, Any] = {}

    @property
    def is_ragged(self) -> bool:
        return self.packed is not None or self.real[0] is not None or self.real[1] is not None

    def pad(self, queries: Tensor | None, keys: Tensor | None, causal: bool) -> None:
        batch, query_count, key_count = self.shape
        own = F.pad(keys, (query_count - key_count, 0)) if causal and keys is not None else None
        self.aligned = not self.causal or queries is None
        self.real = own if queries is None else queries, keys
        both = self._all_real()
        if not (batch and query_count and key_count and may_wait(both[0])):
            return
        lengths = [real.sum(1) for real in both]
        facts = [
            (lengths[0] * lengths[1]).sum(),
            spans.is_one_run(both[0]) & spans.is_one_run(both[1]),
            (both[1][:, 1:] <= both[1][:, :-1]).all(),
            (both[0] == own).all() if own is not None else lengths[0].new_zeros(()),
        ]
        pairs, adjacent, trailing, follows = torch.stack([fact.long() for fact in facts]).tolist()
        self.work, self._adjacent = pairs / (batch * query_count * key_count), bool(adjacent)
        self.aligned |= bool(follows)
        self.trailing = bool(trailing) and self.aligned
        if self.work == 1:
            self.real = None, None

    def pack(self, queries: Tensor, keys: Tensor) -> None:
        self.packed = packing.tamed(queries, self.shape[1]), packing.tamed(keys, self.shape[2])
        if self.shape[1] and self.shape[2] and may_wait(queries):
            lengths = [bounds.diff() for bounds in self.packed]
            longest = [side.bounds.diff().max().long() for side in self._sides()]
            pairs, most_queries, most_keys = torch.stack([(lengths[0] * lengths[1]).sum(), *longest]).tolist()
            self.work, self._longest = pairs / (self.shape[1] * self.shape[2]), (most_queries, most_keys)

    def _all_real(self) -> list[Tensor]:
        return [
            torch.ones(self.shape[0], count, dtype=torch.bool, device=self.device) if real is None else real
            for real, count in zip(self.real, self.shape[1:], strict=True)
        ]

    def _keep(self, key: Any, make: Any, *args: Any) -> Any:
        """A graph that is being recorded has not yet written its tensors, and a mask's gradient needs its own graph."""
        if key in self._kept:
            return self._kept[key]
        if not may_wait(torch.empty(0, device=self.device)) or (self.mask is not None and self.mask.requires_grad):
            return make(*args)
        # Unseen by dispatch modes, since selective checkpointing matches a pass's operators with its second run's.
        with torch.inference_mode(False), _disable_current_modes():
            return self._kept.setdefault(key, make(*args))

    def _sides(self) -> list[Side]:
        if self.packed is not None:
            parts = zip(self.packed, self.shape[1:], (True, False), self._longest, strict=True)
            return [Side(spans.around(bounds, total, queries), most) for bounds, total, queries, most in parts]
        found = []
        for real, given, queries in zip(self._all_real(), self.real, (True, False), strict=True):
            bounds, order = spans.of_rows(real, self._adjacent or given is None, queries)
            found.append(Side(bounds, 2 * real.shape[1], order))  # a gap may join the ends of two rows
        return found

    def _seen(self) -> Tensor | None:
        _, query_count, key_count = self.shape
        rows, columns = (torch.arange(count, device=self.device) for count in (query_count, key_count))
        terms, last = [], rows + (key_count - query_count)
        if self.packed is not None:
            queries, keys = packing.locate(self.packed[0], query_count), packing.locate(self.packed[1], key_count)
            terms.append(torch.where(queries.real, queries.sequence, -1)[:, None] == keys.sequence)
            terms.append(keys.real)
            last = rows + (keys.bounds - queries.bounds)[queries.sequence + 1]
        if self.causal:
            terms.append(columns <= last[:, None])
        if self.real[1] is not None:
            terms.append(self.real[1][:, None, None, :])
        if self.mask is not None and self.mask.dtype is torch.bool:
            terms.append(self.mask)
        seen = None
        for term in terms:
            seen = term if seen is None else seen & term
        return None if seen is None else seen[(None,) * (4 - seen.dim())]

    def _dense(self, dtype: torch.dtype) -> Dense:
        mask = seen = self._seen()
        if self.mask is not None and self.mask.is_floating_point():
            finite = ~(self.mask <= torch.finfo(self.mask.dtype).min)  # NaN reaches the result
            seen = finite if seen is None else seen & finite
            mask = torch.where(seen, self.mask, -torch.inf)
        blind = None if self.real[0] is None else ~self.real[0][:, None, :, None]
        if seen is None or mask is None:
            return Dense(None, blind)
        empty = ~seen.any(3, keepdim=True)
        mask = mask | empty if mask.dtype is torch.bool else mask.masked_fill(empty, 0).to(dtype)
        return Dense(mask, empty if blind is None else empty | blind)

    def sides(self) -> list[Side]:
        return self._keep("sides", self._sides)  # type: ignore[no-any-return]

    def dense(self, dtype: torch.dtype) -> Dense:
        return self._keep(dtype, self._dense, dtype)  # type: ignore[no-any-return]
