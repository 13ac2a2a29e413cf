"""Which keys each query sees, in each form that a backend takes."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.ops.attention import bounds
from fusewright.runtime.device import may_wait

Span = tuple[int, int]


class Dense(NamedTuple):
    mask: Tensor | None
    """Booleans or floats to add, in four dimensions. A query that sees nothing sees everything here."""
    blind: Tensor | None
    """Those queries, whose results must be zeroed."""


class Intervals(NamedTuple):
    bounds: Tensor
    order: Tensor | None
    """If padding may lie between real keys: the permutation of the flat keys that the bounds apply after."""


class Pattern:
    def __init__(self, shape: tuple[int, int, int], device: torch.device, causal: bool, mask: Tensor | None) -> None:
        self.shape, self.device, self.mask = shape, device, mask
        self.causal = causal if shape[1] > 1 else False
        self.window: int | None = None
        self.real: tuple[Tensor | None, Tensor | None] = None, None
        """Of the queries and the keys."""
        self.packed: tuple[Tensor, Tensor] | None = None
        """The queries' and the keys' boundaries, safe to index with."""
        self.given: tuple[Tensor, Tensor] | None = None
        """Each query's run of keys, where it has been read from a whole mask."""
        self.adjacent = False
        """Whether each row's real keys are known to lie side by side."""
        self.trailing = False
        """Whether all padding is known to follow the real tokens."""
        self.share = 0.0
        """Of the keys, those that are known to be real."""
        self._kept: dict[Any, Any] = {}

    @property
    def is_ragged(self) -> bool:
        return any([part is not None for part in (self.packed, self.given, *self.real)])

    def pad(self, queries: Tensor | None, keys: Tensor | None, causal: bool) -> None:
        own = keys if causal else None
        if own is not None and self.shape[1] != self.shape[2]:
            own = F.pad(own, (self.shape[1] - self.shape[2], 0))
        self.real = own if queries is None else queries, keys
        if keys is None or not (all(self.shape) and may_wait(keys)):
            return
        begins = (keys & ~F.pad(keys, (1, 0))[:, :-1]).sum(1)
        facts = [(begins <= 1).all(), (keys[:, 1:] <= keys[:, :-1]).all(), keys.sum()]
        adjacent, trailing, count = torch.stack(facts).tolist()
        self.adjacent, self.trailing, self.share = (
            bool(adjacent),
            bool(trailing) and queries is None,
            count / keys.numel(),
        )
        if count == keys.numel():
            self.real = queries, None

    def within(self, window: int | None) -> "Pattern":
        """Layers with and without a window share a plan."""
        if window is None or window >= max(self.shape[1:]):
            return self
        return self._keep(window, self._within, window)  # type: ignore[no-any-return]

    def _within(self, window: int) -> "Pattern":
        other = Pattern(self.shape, self.device, self.causal, self.mask)
        other.window, other.real, other.packed, other.adjacent = window, self.real, self.packed, self.adjacent
        return other

    def _keep(self, key: Any, make: Any, *args: Any) -> Any:
        """A graph that is being recorded has not yet written its tensors, and a mask's gradient needs its own graph."""
        if key in self._kept:
            return self._kept[key]
        if not may_wait(torch.empty(0, device=self.device)) or (self.mask is not None and self.mask.requires_grad):
            return make(*args)
        # Unseen by dispatch modes, since selective checkpointing matches a pass's operators with its second run's.
        with torch.inference_mode(False), _disable_current_modes():
            return self._kept.setdefault(key, make(*args))

    def _runs(self) -> tuple[Tensor, Tensor]:
        _, query_count, key_count = self.shape
        query = torch.arange(query_count, device=self.device)[None]
        if self.packed is None:
            first, last = torch.zeros_like(query), torch.full_like(query, key_count)
            own = query + (key_count - query_count)
        else:  # the tokens before the first sequence and after the last get no keys
            queries, keys = self.packed
            passed = torch.searchsorted(queries, query[0], right=True)[None]
            first, last = F.pad(keys, (1, 0))[passed], F.pad(keys[1:], (1, 1))[passed]
            own = query if queries is keys else query + F.pad(keys - queries, (0, 1))[passed]
        if self.window is not None:
            first, last = first.maximum(own - (self.window - 1)), last.minimum(own + self.window)
        if self.causal:
            last = last.minimum(own + 1)
        if self.real[0] is not None:
            last = last * self.real[0]
        first = first.clamp(max=key_count)
        return first, last.maximum(first)

    def runs(self) -> tuple[Tensor, Tensor]:
        """`[batch or 1, queries]`: the `[first, last)` of the keys that each sees, if those are real and not masked."""
        return self.given or self._keep("runs", self._runs)  # type: ignore[no-any-return]

    def _intervals(self) -> Intervals:
        (batch, _, keys), real = self.shape, self.real[1]
        is_compiling = torch.compiler.is_compiling()
        if self.window is None and not is_compiling:
            if self.packed and self.packed[0] is self.packed[1]:
                return Intervals(bounds.of_documents(self.packed[0], keys, self.causal), None)
            if self.adjacent and real is not None and real is self.real[0] and self.given is None:
                return Intervals(bounds.of_padded_rows(real, self.causal), None)
        make = bounds.unseen_of_rows if is_compiling else bounds.of_rows
        found, order = make(*self.runs(), real, batch, keys, self.adjacent)
        return Intervals(found, None if real is None or self.adjacent else order)

    def intervals(self) -> Intervals:
        return self._keep("intervals", self._intervals)  # type: ignore[no-any-return]

    def part(self, dtype: torch.dtype, queries: Span, keys: Span) -> Dense:
        rows, columns, seen = slice(*queries), slice(*keys), None
        if self.causal or self.window is not None or self.is_ragged:
            first, last = (edge[:, None, rows, None] for edge in self.runs())
            key = torch.arange(*keys, device=self.device)
            seen = (key >= first) & (key < last)
            seen = seen if self.real[1] is None else seen & self.real[1][:, None, None, columns]
        mask = seen
        if self.mask is not None:
            given = self.mask[:, :, slice(None) if self.mask.shape[2] == 1 else rows, columns]
            shown = given if given.dtype is torch.bool else ~(given <= torch.finfo(given.dtype).min)  # NaN is shown
            mask = seen = shown if seen is None else seen & shown
            mask = mask if given.dtype is torch.bool else torch.where(seen, given, -torch.inf)
        if seen is None or mask is None:
            return Dense(None, None)
        empty = ~seen.any(3, keepdim=True)
        return Dense(mask | empty if mask.dtype is torch.bool else mask.masked_fill(empty, 0).to(dtype), empty)

    def dense(self, dtype: torch.dtype) -> Dense:
        return self._keep(dtype, self.part, dtype, (0, self.shape[1]), (0, self.shape[2]))  # type: ignore[no-any-return]

    def _spans(self, step: int) -> list[Span]:
        (first, last), (_, query_count, key_count) = torch.broadcast_tensors(*self.runs()), self.shape
        edges = torch.stack([first.masked_fill(last <= first, key_count).amin(0), -(last * (last > first)).amax(0)])
        edges = F.pad(edges, (0, -query_count % step), value=key_count).view(2, -1, step).amin(2)
        return [(min(begin, -end), -end) for begin, end in edges.T.tolist()]

    def spans(self, step: int) -> list[Span]:
        """For each `step` queries, the keys outside of which they see none."""
        if not may_wait(torch.empty(0, device=self.device)) or not (self.causal or self.window or self.is_ragged):
            return [(0, self.shape[2])] * -(-self.shape[1] // step)
        return self._keep(("spans", step), self._spans, step)  # type: ignore[no-any-return]
