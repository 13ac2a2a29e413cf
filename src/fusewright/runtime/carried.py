"""Small results that a forward graph leaves for its backward graph. Outside graphs they are made again, for memory."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

Make = Callable[[Any], Tensor]


class _Local(threading.local):
    kept: dict[tuple[Any, ...], tuple[Tensor, Sequence[Tensor]]] | None = None
    """With each result its sources, so that their ids stay theirs."""


_local = _Local()


@contextmanager
def between_graphs() -> Iterator[object]:
    """Around the recording of both passes on this thread. Its value holds the results' memory."""
    try:
        _local.kept = {}
        yield _local.kept
    finally:
        _local.kept = None


def keep(make: Make, sources: Sequence[Tensor]) -> Tensor:
    result = make(sources)
    if _local.kept is not None:
        _local.kept[make, *map(id, sources)] = result, sources
    return result


def reuse(make: Make, sources: Sequence[Tensor]) -> Tensor:
    found = _local.kept.get((make, *map(id, sources))) if _local.kept else None
    return make(sources) if found is None else found[0]
