"""Replays functions of tensors from CUDA graphs.

A graph owns nothing between two replays: its inputs are copied in, and its results are copied out. So all the graphs of
a device share the memory of the largest, and may run in any order.

Where a layer's shape never changes, those copies would be a tenth of the step. Its forward graph then owns what it
keeps for the backward pass, and lends that out.
"""

import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from fusewright.runtime import graphs
from fusewright.runtime.copies import Copies
from fusewright.runtime.errors import first_line

Tensors = dict[Hashable, Tensor]
_MOST_FORMS, _MOST_GRAPHS = 6, 128
_dtype, _is_trained = attrgetter("dtype"), attrgetter("requires_grad")
_lock, _ranks = threading.RLock(), count()


class Placement(NamedTuple):
    """Where some weights lie, and in what form."""

    addresses: tuple[int, ...]
    sizes: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    trained: tuple[bool, ...]
    is_contiguous: bool

    @classmethod
    def of(cls, weights: Sequence[Tensor]) -> "Placement":
        return cls(
            tuple(map(Tensor.data_ptr, weights)), tuple(map(Tensor.numel, weights)), tuple(map(_dtype, weights)),
            tuple(map(_is_trained, weights)), all(map(Tensor.is_contiguous, weights)),
        )  # fmt: skip


class Loan:
    """While it lives, no graph writes to the tensors that came with it."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        """It stands for the tensors' addresses."""


class _Pool:
    """PyTorch takes a pool's handle only for as long as one of its graphs lives."""

    def __init__(self) -> None:
        self.handle = graphs.new_pool()
        self.loans: list[ref[Loan]] = []
        """Their ranks rise."""


_pools: WeakValueDictionary[tuple[torch.device, bool], _Pool] = WeakValueDictionary()
"""Graphs that own memory have a pool to themselves."""


class _Graph:
    def __init__(
        self,
        function: Callable[[Tensors], Tensors],
        like: Tensors,
        device: torch.device,
        copied: Collection[Hashable] | None = None,
    ) -> None:
        """It owns its results but for those that are `copied`, which by default are all."""

        def run() -> tuple[Tensors, Tensors]:
            inputs = {name: tensor.new_empty(tensor.shape) for name, tensor in like.items()}
            return inputs, function(inputs)

        kind = device, copied is not None
        pool = _pools.pop(kind, None) or _Pool()  # after a failure, the next graph begins another
        with torch.inference_mode(False), torch.no_grad():
            self._graph, (inputs, results) = graphs.record(run, pool.handle, device)
            self._names = [name for name in results if copied is None or name in copied]
            self._inputs = Copies(list(map(graphs.unowned, inputs.values())), inward=True)
            self._results = Copies([graphs.unowned(results.pop(name)) for name in self._names], inward=False)
        self.owned, self._rank = results, next(_ranks)
        self._pool = _pools[kind] = pool

    def lend(self) -> Loan | None:
        """None while a replay would overwrite a loan: its own, or a later graph's that lies in its scratch memory."""
        loans = self._pool.loans
        while loans and (newest := loans[-1]()) is None:
            loans.pop()
        if loans and newest and newest.rank >= self._rank:
            return None
        loans.append(ref(loan := Loan(self._rank)))
        return loan

    def replay(self, inputs: Tensors) -> Tensors:
        self._inputs.copy(list(inputs.values()))
        self._graph.replay()
        return dict(zip(self._names, self._results.clones(), strict=True))


class Graphs:
    """Those of the functions that read one set of weights."""

    def __init__(self, addresses: tuple[int, ...], device: torch.device, first_call: int) -> None:
        self._addresses, self.device, self._first_call = addresses, device, first_call
        """The call from which it records. That is put off after a failure."""
        self.recorded: dict[Hashable, _Graph] = {}
        self.calls, self.has_replayed = 0, False

    def fit(self, weights: Sequence[Tensor]) -> bool:
        """Whether they can still be used, in a later pass or on another thread."""
        return tuple(map(Tensor.data_ptr, weights)) == self._addresses and graphs.is_usable(self.device)

    def run(self, key: Hashable, function: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        """`key` stands for the function and its inputs' shapes and dtypes. That must not write to them, or wait."""
        with _lock:
            graph = self.recorded.get(key)
            self.has_replayed = graph is not None
            if graph is not None:
                return graph.replay(inputs)
            results = function(inputs)  # which compiles and plans, as a recording may not
            if self.calls >= self._first_call and len(self.recorded) < _MOST_GRAPHS:
                if graph := _recorded(function, inputs, self.device):
                    self.recorded[key] = graph
                else:
                    self._first_call = 2 * self.calls
            return results


class Replays:
    """The graphs of one caller, such as a layer. They are freed with it, and refer to none of its tensors."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Graphs] = {}
        self._patience = 2
        """The calls that a form needs before it is recorded. It grows where recording has been in vain."""
        self.last: Graphs | None = None
        self._lender: _Graph | None = None
        self._loan: Callable[[], Loan | None] = lambda: None
        self._steady: tuple[Graphs, Hashable] | None = None
        """The graphs and the key of the last calls that might borrow."""
        self._streak, self._least_streak = 0, 2

    def unsettle(self) -> None:
        """Frees what a graph owns, since another kind of step needs the memory."""
        self._least_streak *= 1 + 3 * (self._lender is not None)
        self._steady, self._streak, self._lender = None, 0, None

    def borrow(
        self, key: Hashable, function: Callable[[Tensors], Tensors], inputs: Tensors, copied: Collection[Hashable]
    ) -> tuple[Tensors, Tensors, Loan] | None:
        """In place of `last.run`, once a call repeats. It gives the results that are `copied`, and lends the rest."""
        known: Any = self.last
        if (known, key) != self._steady:
            self.unsettle()
            self._steady = known, key
        self._streak += 1
        with _lock:
            if self._lender is None and self._streak >= self._least_streak:
                self._lender = _recorded(function, inputs, known.device, copied)
                self._least_streak *= 1 + 3 * (self._lender is None)
            if self._lender is None or self._loan():
                return None
            if (loan := self._lender.lend()) is None:  # it was recorded before a layer that now runs first
                self.unsettle()
                return None
            known.has_replayed, self._loan = True, ref(loan)
            return self._lender.replay(inputs), self._lender.owned, loan

    def of(self, form: Hashable, placement: Placement, device: torch.device) -> Graphs | None:
        """`form` is all else that the functions read. With the weights' sizes, it must settle their shapes."""
        self.last, matmul = None, torch.backends.cuda.matmul
        if not placement.is_contiguous:
            return None
        sums = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
        key = form, placement, sums, matmul.fp32_precision
        known = self._known.pop(key, None)
        if known is None:
            known = Graphs(placement.addresses, device, self._patience)
        self.last = self._known[key] = known
        known.calls += 1
        if len(self._known) > _MOST_FORMS:
            oldest = self._known.pop(next(iter(self._known)))
            if oldest.recorded and oldest.calls < self._patience + 4 * len(oldest.recorded):
                self._patience *= 2
        return known


def _recorded(
    function: Callable[[Tensors], Tensors],
    like: Tensors,
    device: torch.device,
    copied: Collection[Hashable] | None = None,
) -> _Graph | None:
    try:
        return _Graph(function, like, device, copied) if graphs.has_room(device) else None
    except torch.OutOfMemoryError:
        return None
    except RuntimeError as error:  # the same kernels have just run, so the fault is the recording's
        warnings.warn(f"fusewright runs a layer without a CUDA graph: {first_line(error)}", stacklevel=2)
        return None
